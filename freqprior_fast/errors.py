"""The package's own exception."""


class UnsupportedError(RuntimeError):
    """A pipeline, schedule or requested path cannot work. The message names the cause and the remedy."""

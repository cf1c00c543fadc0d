"""Files that appear whole or not at all."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure under the user's own path, not that of a temporary file."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise OSError(f"cannot write {str(path)!r}: {cause}; mend that, or choose another path") from error


def _partial_beside(path: Path) -> Path:
    return path.resolve().with_name(f".{uuid.uuid4().hex}.part")


def check_writable(path: Path) -> None:
    """Raise now what `write_atomically` would raise after the work is done."""
    with writing(path):
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise OSError("it is not a plain file")
            path.open("ab").close()
        probe = _partial_beside(path)
        probe.touch()
        probe.unlink()


def write_atomically(path: Path, data: bytes, partial: Path | None = None) -> None:
    """Write `partial`, by default a hidden file beside `path`, and rename it once it is on the disk."""
    partial = partial or _partial_beside(path)
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path.resolve())
        finally:
            partial.unlink(missing_ok=True)

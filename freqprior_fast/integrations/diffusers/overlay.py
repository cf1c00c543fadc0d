"""A stand-in for an object, so that a pipeline's own code can run on our parts with nothing patched."""

from collections.abc import Callable
from itertools import repeat
from types import MethodType
from typing import Any

Getters = dict[str, Callable[[], Any]]


class Overlay:
    """Is `target`, but for the names in `getters`, whose values come from those functions.

    `isinstance` and `super()` take it for the target's class. Assignments reach the target, and methods stay
    bound to it. `rebind` binds those of a user's subclass to the overlay, since they may hold the loop.
    """

    __slots__ = ("_parts",)

    def __init__(self, target: Any, getters: Getters, rebind: bool = False) -> None:
        object.__setattr__(self, "_parts", (target, getters, rebind))

    def __getattribute__(self, name: str) -> Any:
        target, getters, rebind = object.__getattribute__(self, "_parts")
        if name in getters:
            return getters[name]()
        value = getattr(target, name)
        if rebind and isinstance(value, MethodType) and value.__self__ is target and _is_users(value):
            return MethodType(value.__func__, self)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(unwrap(self), name, unwrap(value))

    def __delattr__(self, name: str) -> None:
        delattr(unwrap(self), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__call__(*args, **kwargs)  # by name, this finds the getter's or the target's


def _is_users(method: MethodType) -> bool:
    # An enabled pipeline's `__call__` and `to` are ours, though they carry the module of what they wrap.
    return method.__name__ not in ("__call__", "to") and not (method.__module__ or "").startswith(
        "diffusers."
    )


def constants(**values: Any) -> Getters:
    """Getters that always give these values."""
    return {name: repeat(value).__next__ for name, value in values.items()}


def overlay(target: Any, **values: Any) -> Any:
    """`target` with these attributes replaced."""
    return Overlay(target, constants(**values))


def unwrap(value: Any) -> Any:
    """The object behind an overlay; any other value as it is."""
    return object.__getattribute__(value, "_parts")[0] if type(value) is Overlay else value

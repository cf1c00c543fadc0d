"""What outlives a call: packed weights, and the runners of the last few shapes."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from freqprior_fast.prior import plans
from freqprior_fast.sampling.runner import Runner

CACHED_SHAPES = 4

T = TypeVar("T")

_registry = threading.Lock()
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
_part_locks: "weakref.WeakKeyDictionary[Any, threading.RLock]" = weakref.WeakKeyDictionary()
_gpu_locks: "dict[torch.device, threading.RLock]" = {}


class Engine:
    """One pipeline's caches. Releasing them is always safe: a running call keeps what it is using."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self._runners: dict[Hashable, Runner] = {}  # the least recently used first
        self._kept: dict[Hashable, Any] = {}
        with _registry:
            _engines.add(self)

    def keep(self, name: Hashable, make: Callable[[], T]) -> T:
        """The object kept under `name`, such as a fused model with its packed weights."""
        kept = self._kept
        if name not in kept:
            kept[name] = make()
        return kept[name]

    def find(self, slot: Hashable) -> Runner | None:
        runners = self._runners
        if slot in runners:
            runners[slot] = runners.pop(slot)
        return runners.get(slot)

    def add(self, slot: Hashable, make: Callable[[], Runner]) -> Runner:
        """Evicts first, so that the old buffers and the new never coexist."""
        runners = self._runners
        runners.pop(slot, None)
        while len(runners) >= CACHED_SHAPES:
            del runners[next(iter(runners))]
        runners[slot] = make()
        return runners[slot]

    def discard(self, unwanted: Callable[[Runner], bool]) -> int:
        """Returns how many runners went."""
        before = self._runners
        self._runners = {slot: runner for slot, runner in before.items() if not unwanted(runner)}
        return len(before) - len(self._runners)

    def release(self) -> None:
        if self.device is None or not (self._runners or self._kept):
            return
        with one_call_on(self.device):
            self._runners, self._kept = {}, {}
            if self.device.type == "cuda":
                torch.cuda.empty_cache()  # a graph's pool goes back to the driver only here


def release_all(device: torch.device) -> None:
    """Drop every pipeline's caches on `device`, and the refinement's tables."""
    plans.clear()
    with _registry:
        engines = list(_engines)
    for engine in engines:
        if engine.device == device:
            engine.release()


@contextmanager
def one_call_with(parts: Iterable[Any], device: torch.device | None = None) -> Iterator[None]:
    """Wait for any other call that uses one of `parts`, or `device` if it is a GPU.

    Schedulers, LoRA scales and PAG hold state. A thread that waits holds nothing, so the call that it waits
    for can still enter its pipeline from a callback.
    """
    with _registry:
        locks = [_part_locks.setdefault(part, threading.RLock()) for part in parts]
        if device is not None and device.type == "cuda":
            locks.append(_gpu_locks.setdefault(device, threading.RLock()))
    with ExitStack() as held:
        pending = list(locks)
        while pending:
            lock = pending.pop()
            if lock.acquire(blocking=False):
                held.callback(lock.release)
            else:
                held.close()
                held.enter_context(lock)
                pending = list(locks)
        yield


@contextmanager
def one_call_on(device: torch.device) -> Iterator[None]:
    """Take a GPU, and make it current. Another thread's draw or synchronisation would break a capture."""
    if device.type != "cuda":
        yield
        return
    with one_call_with((), device), torch.cuda.device(device):
        try:
            yield
        finally:
            torch.cuda.current_stream().synchronize()  # the next call may use the buffers on another stream

"""Launching a kernel or, ahead of a network's first run, compiling all its kernels side by side."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import Any

import triton

compiling = ContextVar("compiling", default=False)
"""Whether launches only compile, and so leave their outputs unwritten."""


def cdiv(count: int, size: int) -> int:
    """For the host, where `triton.cdiv` spends microseconds unwrapping constexprs."""
    return -(-count // size)


def launch(kernel: Any, programs: int, *arguments: object, **options: object) -> None:
    """Run `programs` programs, on the one axis of a grid that goes past 65,535."""
    kernel.run(*arguments, grid=(programs,), warmup=compiling.get(), **options)


def _with_launcher(build: Callable[[], Any]) -> Any:
    """Triton 3.6 also builds a C launcher for each kernel. Making one here leaves it in the cache."""
    kernel = build()
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
    return kernel


class _Compilers(ThreadPoolExecutor):
    def submit(self, build: Callable[..., Any], /, *_: Any, **__: Any) -> Future[Any]:
        return super().submit(_with_launcher, build)


def compile_ahead(work: Callable[[], object]) -> None:
    """Compile the kernels that `work` launches, on all cores. Whatever `work` computes is garbage.

    A kernel that does not compile raises its error when it is really launched.
    """

    def rehearse() -> None:
        compiling.set(True)
        with _Compilers() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            work()

    Context().run(rehearse)  # so that no setting outlives it, even after Ctrl-C

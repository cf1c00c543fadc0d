"""Compile the kernels for a GPU that need not be there, by making the real launches on meta tensors."""

import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks import models
from freqprior_fast.kernels import target
from freqprior_fast.kernels.launch import compile_ahead, compiling
from freqprior_fast.ops import tuning
from freqprior_fast.ops.table import KERNELS

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 120: 99 << 10}


def pretend(capability: int) -> list[Any]:
    """From here on, `compile_ahead` builds for that GPU, with nothing tuned yet. Gives the kernels' metadata.

    The process must not be in Triton's interpreter, and can launch nothing afterwards.
    """
    built: list[Any] = []
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        launcher_cls=lambda source, metadata: built.append(metadata),
    )
    triton.runtime.driver.set_active(driver)
    target.gpu = lambda device: target.Gpu(capability, SHARED_BYTES[capability], 132)
    tuning.timings = lambda device: {}
    return built


def check_compiled(work: Callable[[], object]) -> None:
    """Exit if a real run of `work` would still have a kernel to compile."""
    triton.knobs.runtime.jit_cache_hook = lambda repr, **_: sys.exit(f"not compiled ahead: {repr}")
    compiling.set(True)
    work()


def seconds_to_compile(family: models.Family) -> float:
    """The wait for every kernel that an H100 times for this UNet. It leaves out Triton 3.6's launchers."""
    built = pretend(90)
    unet = models.build(family.unet, "meta", torch.float16)
    call = models.fused_call(family, unet, KERNELS)
    start = time.perf_counter()
    compile_ahead(call)
    seconds = time.perf_counter() - start
    assert built
    check_compiled(call)
    return seconds


if __name__ == "__main__":
    print(seconds_to_compile(models.FAMILIES[sys.argv[1]]))

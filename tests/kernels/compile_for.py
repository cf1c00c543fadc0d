"""Compile every Triton kernel for a GPU that is not there: `python -m tests.kernels.compile_for CALLS 90`.

It makes the real launches, on meta tensors, so each kernel is specialised exactly as in use. It needs a
process without the interpreter, and prints one JSON line for each distinct kernel.
"""

import json
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from freqprior_fast.kernels import target
from freqprior_fast.ops import tuning
from freqprior_fast.ops.ddim_step import COLUMNS, ddim_step
from freqprior_fast.ops.refine import TritonRefiner
from freqprior_fast.ops.table import KERNELS

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 120: 99 << 10}


def pretend(capability):
    """From here on, a launch compiles for that GPU and runs nothing. Returns the kernels, as they come."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    target.gpu = lambda device: target.Gpu(capability, SHARED_BYTES[capability], 132)
    kernels, launch = {}, JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        assert len(grid) == 1  # a grid's other axes stop at 65,535
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    def run_ours(problem, like, candidates):
        ours = [run for name, run in candidates.items() if name.startswith(("triton", "separate", "cudnn"))]
        return [run() for run in ours or [candidates["torch"]]][0]  # noqa: RUF015 (all must run)

    JITFunction.run, tuning.run_fastest = compile_only, run_ours
    return kernels


def launch_the_rest():
    shape, meta = torch.Size((1, 4, 16, 64, 64)), torch.device("meta")
    latents, wide = torch.empty(shape, dtype=torch.float16, device=meta), torch.empty(shape, device=meta)
    table, index = wide.new_empty(25, len(COLUMNS)), wide.new_empty(1, dtype=torch.int64)
    for copies in (1, 2):
        ddim_step(
            latents,
            latents.new_empty(copies, 16, 64, 64, 4).movedim(-1, 1),
            wide,
            wide,
            table,
            index,
            kernels=True,
        )
    for parts, epsilon in [(2, latents), (4, None)]:
        refiner = TritonRefiner(torch.ones(parts, *shape[2:]), shape, latents.dtype, meta)
        refiner(latents, epsilon, (wide,) * 4, (1.0, 1.0, 1.0))


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    # On sm_120, Triton 3.6's bulk copies are calls into the driver, which pass 8 bytes on the stack.
    return int(re.search(r"STACK:(\d+)", usage)[1]) - 8 * (b"__cuda_syscall" in kernel.asm["cubin"])


if __name__ == "__main__":
    kernels = pretend(int(sys.argv[2]))
    for op, args, kwargs in pickle.loads(Path(sys.argv[1]).read_bytes()):
        getattr(KERNELS, op)(*args, **kwargs)
    launch_the_rest()
    for kernel in kernels.values():
        print(
            json.dumps(
                {
                    "name": kernel.name,
                    "spilled": spilled_bytes(kernel),
                    "shared": kernel.metadata.shared,
                    "warps": kernel.metadata.num_warps,
                }
            )
        )

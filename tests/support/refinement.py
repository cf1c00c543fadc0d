"""Every way in which the refinement can run, on the GPU if there is one and otherwise on the host."""

import functools
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from freqprior_fast import reference
from freqprior_fast.ops import backend, native, refine_cuda
from freqprior_fast.prior import plans
from tests.support import DEVICE

ROOT = Path(__file__).parents[2]

PATHS = {"torch": "torch", "triton": "triton", "cuda": "cuda", "cuda-cufft": "cuda"}
"""Each path's backend. "cuda-cufft" sends the sizes that would fit on chip to cuFFT too."""


@functools.cache
def host_library():
    """csrc/, built by g++ with loops for launches and a slow stand-in for cuFFT."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    host = ROOT / "tests/csrc/host"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "host.so")
        sources = ["-xc++", ROOT / "csrc/refine.cu", host / "cufft.cpp"]
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", f"-I{host}"]
        subprocess.run(["g++", *flags, *sources, "-ldl", "-o", path], check=True)
        return native.load(path, cufft=path)


@contextmanager
def running(path, device=DEVICE):
    """Yields the `backend=` that takes `path` on `device`, with no plan left over from another."""
    name = PATHS[path]
    with ExitStack() as stack:
        if name == "triton":
            pytest.importorskip("triton")
        if name == "cuda" and device.type == "cpu":
            stack.enter_context(mock.patch.object(native, "library", return_value=host_library()))
            stack.enter_context(mock.patch.object(backend, "why_unavailable", return_value=None))
        elif name == "cuda" and not native.PATH.exists() and not shutil.which("nvcc"):
            pytest.skip("needs nvcc to build the extension")
        if path == "cuda-cufft":
            stack.enter_context(mock.patch.object(refine_cuda, "on_chip_radices", return_value=None))
        plans.clear()
        stack.callback(plans.clear)
        yield name


def inputs(shape, seed=0, device=DEVICE):
    """z_noise, and the four draws."""
    z_noise, *noise = torch.randn(5, *shape, generator=torch.Generator().manual_seed(seed)).to(device)
    return z_noise, noise


def expected(z_noise, noise, low_pass, ratio=0.8):
    """The reference's result, in float64."""
    mask = reference.low_pass_mask(z_noise.shape, low_pass)
    return reference.refine(z_noise.double(), mask, ratio, *(draw.double() for draw in noise))


def lopsided(size, seed=0):
    return torch.rand(size, generator=torch.Generator().manual_seed(seed))

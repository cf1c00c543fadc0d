"""The real build of csrc/, as far as it can be checked with no GPU."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from freqprior_fast.ops import native, refine_cuda
from tests.support.refinement import ROOT

MANDATORY = os.environ.get("FREQPRIOR_BUILD_CUDA") == "1"
needs_nvcc = pytest.mark.skipif(not MANDATORY and not shutil.which("nvcc"), reason="needs nvcc")


def nvcc(*arguments):
    done = subprocess.run(
        ["nvcc", "-std=c++17", f"-I{ROOT}/csrc", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.skipif(not MANDATORY and not native.PATH.exists(), reason="the extension was not built")
def test_the_library_loads_and_finds_torchs_cufft():
    assert native.PATH.exists()
    assert native.why_unavailable() == (None if torch.version.cuda else "this torch was built without CUDA")


@needs_nvcc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_no_kernel_spills(architecture, tmp_path):
    log = nvcc(
        f"-arch={architecture}", "-cubin", "-Xptxas=-v", ROOT / "csrc/refine.cu", "-o", tmp_path / "out"
    )
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}


@needs_nvcc
def test_the_cufft_declarations_match_its_header(tmp_path):
    header = next(Path(torch.__file__).parents[1].glob("nvidia/*/include/cufft.h"), None)
    if header is None:
        pytest.skip("needs the cuFFT that a CUDA build of torch brings")
    shutil.copy(header, tmp_path)  # alone, so that nvcc keeps its own runtime's headers
    nvcc(f"-I{tmp_path}", "-c", Path(__file__).with_name("cufft_check.cpp"), "-o", tmp_path / "out")


@pytest.mark.parametrize(
    ("size", "fits"),
    [
        *[((16, side, side), True) for side in (32, 40, 64, 96)],
        ((24, 48, 84), True),
        ((768, 2, 2), True),
        ((784, 2, 2), False),
        ((16, 96, 128), False),
        ((11, 64, 64), False),
    ],
)
def test_which_sizes_stay_on_chip(size, fits):
    assert (refine_cuda.on_chip_radices(*size) is not None) == fits

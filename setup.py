"""Builds csrc/ into a plain shared library, if there is an nvcc. The rest is in pyproject.toml.

FREQPRIOR_BUILD_CUDA=1 makes that build mandatory, and 0 skips it. Without the library, Triton serves.
"""

import os
import re
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

MODE = os.environ.get("FREQPRIOR_BUILD_CUDA")
NVCC = shutil.which("nvcc") or shutil.which(
    "nvcc", path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
)


def architectures(nvcc: str) -> list[str]:
    """Machine code for each major architecture since Ampere, and the newest one's PTX for later GPUs."""
    known = subprocess.run([nvcc, "--list-gpu-arch"], check=True, capture_output=True, text=True).stdout
    majors = sorted({80, *(n for n in map(int, re.findall(r"compute_(\d+0)\b", known)) if n > 80)})
    codes = [*((n, "sm") for n in majors), (majors[-1], "compute")]
    return [f"-gencode=arch=compute_{n},code={kind}_{n}" for n, kind in codes]


class BuildWithNvcc(build_ext):
    """The library is loaded with ctypes, so it needs neither Python's headers nor torch."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        for ext in self.extensions:  # a failed build must not leave an older one in use
            Path(self.get_ext_fullpath(ext.name)).unlink(missing_ok=True)
        super().run()

    def build_extension(self, ext: Extension) -> None:
        if NVCC is None:
            raise CompileError("FREQPRIOR_BUILD_CUDA=1 needs nvcc; put it on PATH, or set CUDA_HOME")
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)
        flags = ["-std=c++17", "-O3", "-shared", "-cudart=static", "-Icsrc", "-ldl"]
        flags.append("-Xcompiler=-fPIC,-fvisibility=hidden")
        try:
            subprocess.run([NVCC, *flags, *architectures(NVCC), *ext.sources, "-o", output], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error


library = Extension(
    "freqprior_fast.libfreqprior", ["csrc/refine.cu"], depends=glob("csrc/*h"), optional=MODE != "1"
)
wanted = MODE == "1" or (MODE != "0" and NVCC is not None and sys.platform == "linux")
setup(ext_modules=[library] if wanted else [], cmdclass={"build_ext": BuildWithNvcc})

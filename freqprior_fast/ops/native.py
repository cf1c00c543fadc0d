"""Loads the library built from csrc/. It knows no framework, so one build serves every torch version."""

import ctypes
from functools import cache
from pathlib import Path

import torch

PATH = Path(__file__).parents[1] / "libfreqprior.so"


def load(path: Path, cufft: Path) -> ctypes.CDLL:
    """Open the library at `path`, with the cuFFT that `cufft` is or links to. See csrc/refine.h."""
    library = ctypes.CDLL(str(path))
    for name, arguments in {
        "fp_load_cufft": [ctypes.c_char_p],
        "fp_plan_create": [ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_size_t)],
        "fp_plan_destroy": [ctypes.c_void_p],
        "fp_refine": [ctypes.c_char_p],
    }.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, ctypes.c_char_p
    if error := library.fp_load_cufft(bytes(cufft)):
        raise OSError(error.decode())
    return library


@cache
def library() -> ctypes.CDLL:
    """The installed library, on torch's own copy of cuFFT."""
    return load(PATH, Path(torch.__file__).parent / "lib" / "libtorch_cuda.so")


def why_unavailable() -> str | None:
    """Why the library cannot be loaded, or None if it can."""
    if not PATH.exists():
        return "the CUDA extension was not built (reinstall with nvcc on PATH)"
    if torch.version.cuda is None:
        return "this torch was built without CUDA"
    try:
        library()
    except OSError as error:
        return f"the CUDA extension does not load ({error})"
    return None

"""Telling a lack of memory, which passes, from a fault, which is remembered."""

import torch


def out_of_memory(error: BaseException) -> bool:
    """Only torch's allocator raises `OutOfMemoryError`; the driver, cuBLAS and cuFFT say it in words."""
    worded = isinstance(error, RuntimeError) and any(
        s in str(error) for s in ("out of memory", "ALLOC_FAILED")
    )
    return worded or isinstance(error, torch.OutOfMemoryError)

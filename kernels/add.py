"""x += bias + residual in one pass: the epilogue that torch's convolutions lack."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def add_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    size: tl.tensor,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # Last rows first: the cache still holds the end of what the convolution wrote.
    start = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * BLOCK
    index = start + tl.arange(0, BLOCK)
    values = tl.load(x + index, index < size).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + index, index < size).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + ((start % channels).to(tl.int32) + tl.arange(0, BLOCK)) % channels).to(
            tl.float32
        )
    tl.store(x + index, values, index < size)


def add_(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    """`x` and `residual` are contiguous, and `bias` runs along their last axis."""
    add_kernel[(triton.cdiv(x.numel(), 2048),)](x, bias, residual, x.numel(), x.shape[-1], BLOCK=2048)
    return x

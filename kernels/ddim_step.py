"""Guidance and one DDIM update, in place. `ops.ddim_step` has the formula and the table's columns."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 256

# The kernel takes microseconds, so one compilation for every shape is worth more than vector loads.
_SIZES = ["count", "channels", "frames", "height", "width", "to_conditional"]


@triton.jit(do_not_specialize=[*_SIZES, *(f"stride_{axis}" for axis in "bcfhw")])
def ddim_step_kernel(
    latents: tl.tensor,
    output: tl.tensor,
    noise: tl.tensor,
    history: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    frames: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    stride_b: tl.tensor,
    stride_c: tl.tensor,
    stride_f: tl.tensor,
    stride_h: tl.tensor,
    stride_w: tl.tensor,
    to_conditional: tl.tensor,
    COLUMNS: tl.constexpr,
    GUIDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    rest = at // width
    source = output + at % width * stride_w + rest % height * stride_h
    rest = rest // height
    source += rest % frames * stride_f
    rest = rest // frames
    source += rest % channels * stride_c + rest // channels * stride_b

    row = table + tl.load(index) * COLUMNS
    z = tl.load(latents + at, inside).to(tl.float32)
    m = tl.load(source, inside).to(tl.float32)
    if GUIDED:
        m += tl.load(row + 8) * (tl.load(source + to_conditional, inside).to(tl.float32) - m)

    clip, sigma, momentum = tl.load(row + 2), tl.load(row + 6), tl.load(row + 7)
    clean = tl.minimum(tl.maximum(tl.load(row) * z + tl.load(row + 1) * m, -clip), clip)
    z = tl.load(row + 3) * clean + tl.load(row + 4) * z + tl.load(row + 5) * m
    # A term whose weight is 0 is not read: its buffer may hold an earlier call's NaNs.
    if sigma != 0:
        z += sigma * tl.load(noise + at, inside)
    if momentum != 0:
        z += momentum * (clean - tl.load(history + at, inside))
    tl.store(history + at, clean, inside)
    tl.store(latents + at, z.to(latents.dtype.element_ty), inside)


def ddim_step(
    latents: Tensor, output: Tensor, noise: Tensor, history: Tensor, table: Tensor, index: Tensor
) -> None:
    count, batch = latents.numel(), latents.shape[0]
    ddim_step_kernel[(triton.cdiv(count, BLOCK),)](
        latents,
        output,
        noise,
        history,
        table,
        index,
        count,
        *latents.shape[1:],
        *output.stride(),
        batch * output.stride(0),
        COLUMNS=table.shape[1],
        GUIDED=output.shape[0] != batch,
        BLOCK=BLOCK,
    )

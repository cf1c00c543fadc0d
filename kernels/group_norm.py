"""GroupNorm + SiLU over channels-last tokens, with a per-channel shift and a skip connection joined on.

Two launches: partial sums, then the normalisation, which adds up the partial sums that it needs. The rows
of a sample are split into chunks, as a norm across frames has only 64 groups for 132 multiprocessors.
No atomics are used, so the result is the same on every run.

Programs take aligned strips of channels, which groups of 10 straddle. The pairs (strip, group) that
overlap form a staircase, so strip + group numbers each pair's slot. Sums are taken about a pivot, one
element of the group, which keeps the variance accurate when the mean is large.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor


@dataclass(frozen=True)
class Split:
    """About how many programs each launch has, and the elements that a program writes at a time."""

    summing: int = 1024
    writing: int = 2048
    elements: int = 4096
    warps: int = 4
    chunks: int = 128


@triton.jit
def _strip(
    x: tl.tensor,
    skip: tl.tensor,
    sample: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    own: tl.tensor,
    channels: tl.tensor,
    STRIP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the strip that starts at channel `first` lies in row 0 of `sample`, and its row stride."""
    base, stride = x + first, own + tl.zeros((), tl.int32)
    if skip is not None:
        base = tl.where(first < own, base, skip + (first - own))
        stride = tl.where(first < own, stride, channels - own)
    stride = tl.multiple_of(stride, STRIP)
    return base + sample.to(tl.int64) * rows * stride, stride


@triton.jit
def _offset(
    x: tl.tensor, skip: tl.tensor, shift: tl.tensor, sample: tl.tensor, channel: tl.tensor, sizes: tl.tuple
) -> tl.tensor:
    """For each channel, what to add to x to get its distance from the group's pivot."""
    rows, own, channels, size, per_shift, shift_stride = sizes
    lead = channel // size * size
    row = sample.to(tl.int64) * rows + rows * 3 // 7  # away from the borders, where padding makes outliers
    offset = -tl.load(x + row * own + lead, lead < own, other=0.0).to(tl.float32)
    if skip is not None:
        offset -= tl.load(skip + row * (channels - own) + lead - own, lead >= own, other=0.0).to(tl.float32)
    if shift is not None:
        shift += sample // per_shift * shift_stride
        offset += tl.load(shift + channel).to(tl.float32) - tl.load(shift + lead).to(tl.float32)
    return offset


@triton.jit(do_not_specialize=["rows", "size", "per_shift", "shift_stride", "slots", "chunks", "span"])
def group_sums_kernel(
    x: tl.tensor,
    skip: tl.tensor,
    shift: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    own: tl.tensor,
    channels: tl.tensor,
    size: tl.tensor,
    per_shift: tl.tensor,
    shift_stride: tl.tensor,
    slots: tl.tensor,
    chunks: tl.tensor,
    span: tl.tensor,
    STRIP: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    # Last sample first: the cache still holds the end of what the previous kernel wrote.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    strips = channels // STRIP
    strip, chunk, sample = index % strips, index // strips % chunks, index // strips // chunks
    channel = strip * STRIP + tl.arange(0, STRIP)
    offset = _offset(x, skip, shift, sample, channel, (rows, own, channels, size, per_shift, shift_stride))
    base, stride = _strip(x, skip, sample, strip * STRIP, rows, own, channels, STRIP)

    total, squares = tl.zeros((ROWS, STRIP), tl.float32), tl.zeros((ROWS, STRIP), tl.float32)
    end = tl.minimum(rows, chunk * span + span)
    for start in range(chunk * span, end, 4 * ROWS):
        for part in tl.static_range(4):
            row = (start + part * ROWS + tl.arange(0, ROWS))[:, None]
            values = tl.load(base + row.to(tl.int64) * stride + tl.arange(0, STRIP), row < end)
            values = tl.where(row < end, values.to(tl.float32) + offset, 0.0)
            total += values
            squares += values * values

    group = strip * STRIP // size + tl.arange(0, SLOTS)
    member = (channel // size)[None, :] == group[:, None]
    place = sums + ((sample.to(tl.int64) * slots + strip + group) * chunks + chunk) * 2
    present = group * size < strip * STRIP + STRIP
    tl.store(place, tl.sum(tl.where(member, tl.sum(total, 0), 0.0), 1), present)
    tl.store(place + 1, tl.sum(tl.where(member, tl.sum(squares, 0), 0.0), 1), present)


@triton.jit(do_not_specialize=["rows", "size", "per_shift", "shift_stride", "slots", "chunks", "span"])
def group_norm_kernel(
    x: tl.tensor,
    skip: tl.tensor,
    shift: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    own: tl.tensor,
    channels: tl.tensor,
    size: tl.tensor,
    per_shift: tl.tensor,
    shift_stride: tl.tensor,
    slots: tl.tensor,
    chunks: tl.tensor,
    span: tl.tensor,
    eps: tl.tensor,
    STRIP: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    CHUNKS: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    strips, parts = channels // STRIP, tl.cdiv(rows, span)
    strip, part, sample = index % strips, index // strips % parts, index // strips // parts
    channel = strip * STRIP + tl.arange(0, STRIP)
    offset = _offset(x, skip, shift, sample, channel, (rows, own, channels, size, per_shift, shift_stride))
    gain, level = tl.load(weight + channel).to(tl.float32), tl.load(bias + channel).to(tl.float32)

    lowest = strip * STRIP // size
    slot = lowest + lowest * size // STRIP + tl.arange(0, SLOTS)
    chunk = tl.arange(0, CHUNKS)[None, :]
    place = sums + ((sample.to(tl.int64) * slots + slot[:, None]) * chunks + chunk) * 2
    stored = (slot[:, None] < slots) & (chunk < chunks)
    total, squares = tl.split(
        tl.sum(tl.load(place[:, :, None] + tl.arange(0, 2), stored[:, :, None], 0.0), 1)
    )
    group = (channel // size)[:, None]
    member = (slot >= group + group * size // STRIP) & (slot <= group + (group * size + size - 1) // STRIP)
    count = rows.to(tl.float32) * size
    mean = tl.sum(tl.where(member, total, 0.0), 1) / count
    variance = tl.sum(tl.where(member, squares, 0.0), 1) / count - mean * mean
    gain *= tl.rsqrt(tl.maximum(variance, 0.0) + eps)
    offset -= mean

    base, stride = _strip(x, skip, sample, strip * STRIP, rows, own, channels, STRIP)
    out += sample.to(tl.int64) * rows * channels
    end = tl.minimum(rows, part * span + span)
    for start in range(part * span, end, ROWS):
        row = (start + tl.arange(0, ROWS))[:, None]
        values = tl.load(base + row.to(tl.int64) * stride + tl.arange(0, STRIP), row < end)
        values = (values.to(tl.float32) + offset) * gain + level
        if SILU:
            values /= 1.0 + tl.exp2(-1.4426950408889634 * values)
        tl.store(out + row.to(tl.int64) * channels + channel, values, row < end)


def _span(rows: int, parts: int, multiple: int) -> int:
    return triton.cdiv(rows, max(parts, 1) * multiple) * multiple


def group_norm(
    x: Tensor,
    skip: Tensor | None,
    shift: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    *,
    groups: int,
    eps: float,
    silu: bool,
    split: Split = Split(),
) -> Tensor:
    """Normalise contiguous `x` (samples, rows, C₁) and `skip` (…, C₂) as one; `shift` is (videos, C₁ + C₂)."""
    samples, rows, own = x.shape
    channels = len(weight)
    size = channels // groups
    strip = math.gcd(own, channels, 64)
    strips = channels // strip
    slots = groups + strips - 1
    # The slots that one strip's groups fill. At least 16, so that all usual widths share one kernel.
    near = max(16, triton.next_power_of_2(triton.cdiv(strip, size) + 1 + 2 * triton.cdiv(size, strip)))
    per_shift, shift_stride = (1, 0) if shift is None else (samples // len(shift), shift.stride(0))

    step = 256 * split.warps // strip
    span = _span(rows, min(split.summing // (samples * strips), split.chunks), 4 * step)
    chunks = triton.cdiv(rows, span)
    sums = x.new_empty((samples, slots, chunks, 2), dtype=torch.float32)
    sizes = (rows, own, channels, size, per_shift, shift_stride, slots, chunks)
    group_sums_kernel[(samples * chunks * strips,)](
        x, skip, shift, sums, *sizes, span, STRIP=strip, ROWS=step, SLOTS=near, num_warps=split.warps
    )

    out = x.new_empty((samples, rows, channels))
    step = split.elements // strip
    span = _span(rows, split.writing // (samples * strips), step)
    group_norm_kernel[(samples * triton.cdiv(rows, span) * strips,)](
        *(x, skip, shift, sums, weight, bias, out, *sizes, span, eps),
        STRIP=strip,
        ROWS=step,
        SLOTS=near,
        CHUNKS=8 if chunks <= 8 else split.chunks,
        SILU=silu,
        num_warps=split.warps,
    )
    return out

"""Attention over strided (batch, group, token, head, dim) views, so that no layout is ever transposed.

Temporal attention has the pixels as its groups and reads the frames by stride, in tiles of 16 tokens
where library kernels pad to 64 or more. A head is split into two powers of two (40 = 32 + 16, half
masked; 80 = 64 + 16; 160 = 128 + 32). Keys that fit one tile need no running softmax.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from freqprior_fast.kernels.descriptors import describe, opened


@dataclass(frozen=True)
class Tile:
    """A program's share: `queries` tokens of one head, against `keys` tokens at a time."""

    queries: int
    keys: int
    warps: int
    stages: int = 1
    split: bool = True
    registers: int | None = None

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}_w{self.warps}s{self.stages}{'' if self.split else 'p'}r{self.registers}"


def head_parts(dim: int, split: bool = True) -> tuple[int, int]:
    """Two tile widths that cover a head; the second may be 0."""
    whole = max(16, triton.next_power_of_2(dim))
    rest = max(16, triton.next_power_of_2(dim - whole // 2))
    return (whole // 2, rest) if split and rest < whole // 2 else (whole, 0)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    if WIDEN:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _rows(
    base: tl.tensor, strides: tl.tuple, place: tl.tuple, token: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    start = place[0].to(tl.int64) * strides[0] + place[1].to(tl.int64) * strides[1] + place[2] * DIM
    return base + start + token.to(tl.int64)[:, None] * strides[2]


@triton.jit
def _load(
    rows: tl.tensor, valid: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    dims = FIRST + tl.arange(0, WIDTH)[None, :]
    return tl.load(rows + dims, valid[:, None] & (dims < DIM), other=0.0)


@triton.jit
def _store(
    rows: tl.tensor, valid: tl.tensor, values: tl.tensor, FIRST: tl.constexpr, DIM: tl.constexpr
) -> None:
    dims = FIRST + tl.arange(0, values.shape[1])[None, :]
    tl.store(rows + dims, values, valid[:, None] & (dims < DIM))


@triton.jit
def _part(source: tl.tensor_descriptor, place: tl.tuple, start: tl.tensor, FIRST: tl.constexpr) -> tl.tensor:
    tile = source.load([place[0], place[1], place[2], start, FIRST])
    return tile.reshape(tile.shape[3], tile.shape[4])


@triton.jit(do_not_specialize=["groups", "heads", "queries", "keys"])
def short_attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tuple,
    kv_strides: tl.tuple,
    out_strides: tl.tuple,
    groups: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    # Heads are innermost, as neighbours share cache lines. The last come first, as they are still cached.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    blocks = tl.cdiv(queries, QUERIES)
    sequence = index // heads // blocks
    place = (sequence // groups, sequence % groups, index % heads)
    query, key = index // heads % blocks * QUERIES + tl.arange(0, QUERIES), tl.arange(0, KEYS)
    asked, known = query < queries, key < keys
    q, out = _rows(q, q_strides, place, query, DIM), _rows(out, out_strides, place, query, DIM)
    k, v = _rows(k, kv_strides, place, key, DIM), _rows(v, kv_strides, place, key, DIM)

    q_main, k_main, v_main = (
        _load(q, asked, 0, MAIN, DIM),
        _load(k, known, 0, MAIN, DIM),
        _load(v, known, 0, MAIN, DIM),
    )
    if REST:
        q_rest, k_rest = _load(q, asked, MAIN, REST, DIM), _load(k, known, MAIN, REST, DIM)
        v_rest = _load(v, known, MAIN, REST, DIM)
    scores = _dot(q_main, k_main.T, None, WIDEN)
    if REST:
        scores = _dot(q_rest, k_rest.T, scores, WIDEN)
    scores = tl.where(known[None, :], scores * SCALE, -float("inf"))
    weights = tl.exp2(scores - tl.max(scores, 1, keep_dims=True))
    norm = 1.0 / tl.sum(weights, 1, keep_dims=True)
    _store(out, asked, _dot(weights, v_main, None, WIDEN) * norm, 0, DIM)
    if REST:
        _store(out, asked, _dot(weights, v_rest, None, WIDEN) * norm, MAIN, DIM)


@triton.jit(do_not_specialize=["groups", "heads", "queries", "keys"])
def long_attention_kernel(
    q: tl.tensor,
    k: tl.tensor_descriptor,
    k_rest: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    v_rest: tl.tensor_descriptor,
    out: tl.tensor,
    q_strides: tl.tuple,
    out_strides: tl.tuple,
    groups: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    blocks = tl.cdiv(queries, QUERIES)
    sequence = index // blocks // heads
    place = (sequence // groups, sequence % groups, index // blocks % heads)
    query = index % blocks * QUERIES + tl.arange(0, QUERIES)
    asked = query < queries
    q = _rows(q, q_strides, place, query, DIM)
    k, v = opened(k, TMA), opened(v, TMA)
    q_main, main = _load(q, asked, 0, MAIN, DIM), tl.zeros((QUERIES, MAIN), tl.float32)
    if REST:
        k_rest, v_rest = opened(k_rest, TMA), opened(v_rest, TMA)
        q_rest, rest = _load(q, asked, MAIN, REST, DIM), tl.zeros((QUERIES, REST), tl.float32)

    peak, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    for start in range(0, keys, KEYS):
        scores = _dot(q_main, _part(k, place, start, 0).T, None, WIDEN)
        if REST:
            scores = _dot(q_rest, _part(k_rest, place, start, MAIN).T, scores, WIDEN)
        if RAGGED:
            scores = tl.where(start + tl.arange(0, KEYS)[None, :] < keys, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, fade = tl.exp2(scores * SCALE - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * fade + tl.sum(weights, 1)
        main = _dot(weights, _part(v, place, start, 0), main * fade[:, None], WIDEN)
        if REST:
            rest = _dot(weights, _part(v_rest, place, start, MAIN), rest * fade[:, None], WIDEN)

    out, norm = _rows(out, out_strides, place, query, DIM), 1.0 / total[:, None]
    _store(out, asked, main * norm, 0, DIM)
    if REST:
        _store(out, asked, rest * norm, MAIN, DIM)


def attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *, tile: Tile, tma: bool) -> None:
    """Fill `out` with softmax(q·kᵀ / √dim)·v. Heads lie side by side, and `k` and `v` have equal strides."""
    batch, groups, queries, heads, dim = q.shape
    keys = k.shape[2]
    main, rest = head_parts(dim, tile.split)
    grid = (batch * groups * heads * triton.cdiv(queries, tile.queries),)
    sizes = (
        groups,
        heads,
        queries,
        keys,
        math.log2(math.e) / math.sqrt(dim),
        dim,
        main,
        rest,
        tile.queries,
        tile.keys,
    )
    # The interpreter cannot multiply bfloat16.
    options = {
        "WIDEN": q.is_cpu,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "maxnreg": tile.registers,
    }
    q_strides, out_strides = q.stride()[:3], out.stride()[:3]
    if keys <= tile.keys:
        short_attention_kernel[grid](q, k, v, out, q_strides, k.stride()[:3], out_strides, *sizes, **options)
        return
    parts = [
        describe(source.transpose(2, 3) if width else None, [1, 1, 1, tile.keys, width], tma)
        for source in (k, v)
        for width in (main, rest)
    ]
    long_attention_kernel[grid](
        q, *parts, out, q_strides, out_strides, *sizes, keys % tile.keys > 0, tma, **options
    )

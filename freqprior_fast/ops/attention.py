"""softmax(q·kᵀ / √dim)·v over the tokens of (batch, group, token, head, dim) views, in any strides.

The result is dense, with its first three axes in the same order in memory as q's.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from freqprior_fast.ops import tuning

if TYPE_CHECKING:
    from freqprior_fast.kernels.attention import Tile

Library = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Attention on (batch, head, token, dim)."""

_GRID_LIMIT = 65_535  # library kernels put the batch on a grid's y or z axis


def _by_library(library: Library, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if len(q) * q.shape[1] <= _GRID_LIMIT and q.stride(1) >= q.stride(2):
        result = library(*(t.flatten(0, 1).transpose(1, 2) for t in (q, k, v)))
        return result.transpose(1, 2).contiguous().view(q.shape)
    out = torch.empty_like(q)
    for video in range(len(q)):
        for *parts, target in zip(
            *(t[video].transpose(1, 2).split(_GRID_LIMIT) for t in (q, k, v, out)), strict=True
        ):
            target.copy_(library(*parts))
    return out


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _by_library(F.scaled_dot_product_attention, q, k, v)


@cache
def _xformers() -> Library | None:
    try:
        attend = import_module("xformers.ops").memory_efficient_attention
    except (ImportError, AttributeError):
        return None
    return lambda *qkv: attend(*(t.transpose(1, 2) for t in qkv)).transpose(1, 2)


def _libraries(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Library]:
    """torch's kernels are called by name, as its switch between them is global to the process."""
    cuda, aten = torch.backends.cuda, torch.ops.aten
    libraries: dict[str, Library] = {"torch": F.scaled_dot_product_attention}
    if not q.is_cuda or not tuning.aligned(q, k, v):
        return libraries
    sample = cuda.SDPAParams(*(t[0, :1].transpose(1, 2) for t in (q, k, v)), None, 0.0, False, False)
    if cuda.can_use_cudnn_attention(sample):
        libraries["cudnn"] = lambda *qkv: aten._scaled_dot_product_cudnn_attention(*qkv, None, False)[0]
    if cuda.can_use_flash_attention(sample) and q.shape[-1] % 8 == 0:
        libraries["flash"] = lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv)[0]
        if xformers := _xformers():
            libraries["xformers"] = xformers
    return libraries


@cache
def offered(queries: int, keys: int, dim: int, itemsize: int, gpu: tuning.Gpu) -> list["Tile"]:
    from freqprior_fast.kernels.attention import Tile

    if dim > 160:
        return []
    if keys <= 32:
        return [Tile(16, 16, 1) if keys <= 16 else Tile(32, 32, 2)]
    if itemsize == 4:
        return [Tile(16, 32, 4)]
    if keys <= 128:
        return [Tile(64, 64 if keys <= 64 else 128, 4)]
    return [Tile(64, 64, 4, 2)]


def fast_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from freqprior_fast.kernels.attention import attention as kernel

    gpu = tuning.gpu(q.device)

    def launch(tile: "Tile") -> Tensor:
        out = torch.empty_like(q)
        kernel(q, k, v, out, tile=tile, tma=gpu.tma)
        return out

    candidates = {
        name: partial(_by_library, library, q, k, v) for name, library in _libraries(q, k, v).items()
    }
    for tile in offered(q.shape[2], k.shape[2], q.shape[-1], q.itemsize, gpu):
        if k.shape[2] <= tile.keys or tuning.aligned(k, v):
            candidates[f"triton {tile}"] = partial(launch, tile)
    return tuning.run_fastest(f"attention {tuple(q.shape)} {k.shape[2]} {q.stride(2)}", q, candidates)

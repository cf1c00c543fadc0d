"""Which tiles of the matmul kernel are worth timing, for each kind of product and each GPU."""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Literal

from torch import Tensor

from freqprior_fast.ops import tuning

if TYPE_CHECKING:
    from freqprior_fast.kernels.matmul import Tile

Kind = Literal["linear", "geglu", "conv"]


@cache
def offered(kind: Kind, width: int, itemsize: int, gpu: tuning.Gpu) -> list["Tile"]:
    """The tiles for `width` output channels. Each costs a second to compile, so the lists are short."""
    from freqprior_fast.kernels.matmul import Tile

    if itemsize == 4:
        tiles = [Tile(64, 64, depth=16, stages=2, store=32)]
    elif gpu.capability != 90:
        tiles = [Tile(128, 128, depth=32, warps=8)]
    elif kind == "geglu":
        tiles = [Tile(128, 128), Tile(128, 256, warps=8, stages=4, resident=1)]
    else:
        tiles = [Tile(128, 128)]
    return [tile for tile in tiles if tile.shared_bytes(itemsize) <= gpu.shared_bytes]


def candidates(kind: Kind, out: Tensor, run: Callable[[Callable[..., None]], object]) -> tuning.Candidates:
    """A candidate for each tile. `run` fills `out`, given the kernel's launcher with that tile chosen."""
    from freqprior_fast.kernels.matmul import matmul

    gpu = tuning.gpu(out.device)

    def launch(tile: "Tile") -> Tensor:
        run(partial(matmul, tile=tile, multiprocessors=gpu.multiprocessors, tma=gpu.tma))
        return out

    return {
        f"triton {tile}": partial(launch, tile) for tile in offered(kind, out.shape[-1], out.itemsize, gpu)
    }

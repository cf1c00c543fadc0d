"""The refinement as one call into csrc/. The plan is made here; torch owns all the memory."""

import ctypes
import math
import struct
import weakref

import torch
from torch import Tensor

from freqprior_fast.ops import native
from freqprior_fast.ops.refine import Draws, KernelRefiner, Weights, half_spectrum

# These mirror csrc/refine.h, fft.cuh, device.cuh and on_chip.cuh.
_MAX_STAGES = 12
_PROBLEM = struct.Struct(f"7q2P{3 * _MAX_STAGES}q")
_CALL = struct.Struct("10P4q3f0q")
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_RADICES = (8, 4, 2, 3, 5, 7)
_TILE_POINTS = 96 * 1024 // 8
_NARROWEST_STRIP = 16
_FLOAT_BYTES = 4


def on_chip_radices(frames: int, height: int, width: int) -> list[list[int]] | None:
    """Each axis's radices for the on-chip transforms, or None if the size needs cuFFT."""
    if max(height * (width | 1), frames * _NARROWEST_STRIP) > _TILE_POINTS:
        return None
    axes: list[list[int]] = []
    for n in (frames, height, width):
        axes.append([])
        for radix in _RADICES:
            while n % radix == 0:
                axes[-1].append(radix)
                n //= radix
        if n > 1:
            return None
    return axes


def _scrambled(radices: list[int]) -> Tensor:
    """The frequency that csrc/fft.cuh leaves at each position of an axis."""
    order = [0]
    for radix in reversed(radices):
        order = [digit + radix * rest for digit in range(radix) for rest in order]
    return torch.tensor(order, device="cpu")


def _on_chip_tables(gains: Tensor, axes: list[list[int]]) -> Tensor:
    """The complex gains and then the roots of unity, as csrc/on_chip.cuh reads them."""
    gain = torch.complex(gains[0], -gains[1]) / gains[0].numel()
    for axis, radices in enumerate(axes):
        gain = gain.index_select(axis, _scrambled(radices))
    turns = torch.cat([torch.arange(n, dtype=torch.float64, device="cpu") / n for n in gain.shape])
    return torch.view_as_real(torch.cat([gain.flatten(), torch.exp(-2j * math.pi * turns)]))


def _raise(message: bytes) -> None:
    text = message.decode()
    raise (torch.OutOfMemoryError if "out of memory" in text else RuntimeError)(text)


class CudaRefiner(KernelRefiner):
    """Three launches where the transforms fit on chip, and cached cuFFT plans for all other cases."""

    def __init__(self, gains: Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        axes = on_chip_radices(*shape[2:]) if len(gains) == 2 else None
        self.on_chip = axes is not None
        super().__init__(_on_chip_tables(gains, axes) if axes else half_spectrum(gains), device)
        roots = self.tables[gains[0].numel() :].data_ptr() if axes else 0
        radices = [r for axis in axes or [[]] * 3 for r in axis + [0] * (_MAX_STAGES - len(axis))]
        problem = _PROBLEM.pack(
            *shape, _DTYPES.index(dtype), len(gains), self.tables.data_ptr(), roots, *radices
        )

        library, plan, workspace_bytes = native.library(), ctypes.c_void_p(), ctypes.c_size_t()
        with torch.cuda.device_of(self.tables):
            if error := library.fp_plan_create(problem, plan, workspace_bytes):
                _raise(error)
        # At exit the CUDA runtime may be gone first.
        weakref.finalize(self, library.fp_plan_destroy, plan).atexit = False
        self._plan, self._refine = plan.value, library.fp_refine
        self._workspace_floats = -(-workspace_bytes.value // _FLOAT_BYTES)
        self._size = shape[1:].numel()

    def launch(
        self, z: Tensor, epsilon: Tensor | None, draws: Draws, weights: Weights, stream: int
    ) -> Tensor:
        # A workspace for each call keeps threads, streams and graphs apart; torch's allocator recycles it.
        workspace, out = self.tables.new_empty(self._workspace_floats), torch.empty_like(z)
        if isinstance(draws, Tensor):
            first, step, stride = draws.data_ptr(), self._size * _FLOAT_BYTES, self._size * 4
            where = (first, first + step, first + 2 * step, first + 3 * step, stride, stride, stride, stride)
        else:
            a, b, c, d = draws
            where = (
                *(a.data_ptr(), b.data_ptr(), c.data_ptr(), d.data_ptr()),
                *(a.stride()[0], b.stride()[0], c.stride()[0], d.stride()[0]),
            )
        # With no ε the kernel reads z twice, from cache, and so needs no branch.
        source = z.data_ptr()
        second = source if epsilon is None else epsilon.data_ptr()
        call = _CALL.pack(
            self._plan, stream, workspace.data_ptr(), out.data_ptr(), source, second, *where, *weights
        )
        if error := self._refine(call):
            _raise(error)
        return out

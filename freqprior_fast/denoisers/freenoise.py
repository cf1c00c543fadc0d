"""diffusers' FreeNoise: temporal attention in overlapping windows of frames, whose results are averaged."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor

from freqprior_fast.denoisers.reader import Reader


@lru_cache(16)
def _on_device(weights: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Cached, as a copy from the host at each reading would wait for the device."""
    return torch.tensor(weights, dtype=dtype, device=device).view(-1, 1, 1, 1)


@dataclass(frozen=True, eq=False)
class Windows:
    weights: Tensor  # of each frame in a window
    stride: int

    @classmethod
    def read(cls, reader: Reader, module: Any) -> Self:
        weights = tuple(module._get_frame_weights(module.context_length, module.weighting_scheme))
        if len(weights) != module.context_length or not 0 < module.context_stride <= len(weights):
            reader.refuse(module, "has weights that do not fit its window, or windows that leave gaps")
        return cls(_on_device(weights, reader.dtype, reader.device), module.context_stride)

    def __len__(self) -> int:
        return len(self.weights)

    def average(self, attend: Callable[[Tensor], Tensor], h: Tensor, out: Tensor) -> Tensor:
        """The weighted mean of `attend` over the windows of `h` (B, F, H, W, C), written to `out`."""
        frames, length = h.shape[1], len(self)
        total, shares = torch.zeros_like(h), h.new_zeros(frames, 1, 1, 1, dtype=torch.float32)
        starts = range(0, frames - length + 1, self.stride)
        for start in starts:
            window = slice(start, start + length)
            total[:, window].addcmul_(attend(h[:, window].contiguous()), self.weights)
            shares[window].add_(self.weights)
        if rest := frames - length - starts[-1]:  # a last window serves the frames that are left over
            total[:, -rest:].addcmul_(attend(h[:, -length:].contiguous())[:, -rest:], self.weights[-rest:])
            shares[-rest:].add_(self.weights[-rest])  # diffusers divides them all by the first one's weight
        return torch.div(total, shares, out=out)

"""The paper, line for line, in plain torch: the oracle of the tests and the baseline of the benchmarks.

It shares no code with what it checks.
"""

import math

import torch
from torch import Tensor

from freqprior_fast.config import LowPass

FHW = (-3, -2, -1)


def low_pass_mask(shape: tuple[int, ...], low_pass: LowPass | Tensor) -> Tensor:
    """The filter M for a `shape` that ends in (F, H, W): float64, on the CPU, in `fftshift` order."""
    if isinstance(low_pass, Tensor):
        return low_pass.cpu().double()
    if low_pass.spatial == 0 or low_pass.temporal == 0:
        return torch.zeros(shape[-3:], dtype=torch.float64)
    axes = [2 * (torch.arange(n, dtype=torch.float64) - n // 2) / n for n in shape[-3:]]
    t, h, w = torch.meshgrid(axes, indexing="ij")
    t, h, w = t / low_pass.temporal, h / low_pass.spatial, w / low_pass.spatial
    r2 = t**2 + h**2 + w**2
    edge = 1 + 1e-12  # a bin that lies on the edge passes, however it rounds
    if low_pass.kind == "butterworth":
        return 1 / (1 + r2**low_pass.order)
    if low_pass.kind == "gaussian":
        return torch.exp(-r2 / 2)
    if low_pass.kind == "ideal":
        return (r2 <= edge).double()
    return ((t**2 <= edge) & (h**2 <= edge) & (w**2 <= edge)).double()


def renoise(z_t: Tensor, epsilon: Tensor, alpha_bar_t: float, alpha_bar_T: float) -> Tensor:
    """Eq. 1: diffuse z_t from timestep t to T, with the first noise ε."""
    return math.sqrt(alpha_bar_T / alpha_bar_t) * z_t + math.sqrt(1 - alpha_bar_T / alpha_bar_t) * epsilon


def refine(
    z_noise: Tensor, mask: Tensor, ratio: float, eta1: Tensor, eta2: Tensor, y1: Tensor, y2: Tensor
) -> Tensor:
    """Eq. 2-5, on float32 or float64 (B, C, F, H, W) tensors. `mask` is (F, H, W), in `fftshift` order."""
    cos, sin = ratio, math.sqrt(1 - ratio**2)
    # Eq. 2
    x1 = (cos * z_noise + sin * eta1) / math.sqrt(1 + cos**2)
    x2 = (cos * z_noise + sin * eta2) / math.sqrt(1 + cos**2)
    # Eq. 3
    x1, x2, y1, y2 = (torch.fft.fftn(v, dim=FHW) for v in (x1, x2, y1, y2))
    # Eq. 4. Shifting the one mask is cheaper than shifting the six spectra.
    mask = torch.fft.ifftshift(mask, dim=FHW)
    low, high = mask.to(z_noise), ((1 - mask**2) ** 0.5).to(z_noise)
    z1 = low * x1 + high * y1
    z2 = low * x2 + high * y2
    # Eq. 5
    z1, z2 = torch.fft.ifftn(z1, dim=FHW), torch.fft.ifftn(z2, dim=FHW)
    return (z1.real + z1.imag + z2.real - z2.imag) / math.sqrt(2)


def free_init(z_noise: Tensor, mask: Tensor, eta: Tensor) -> Tensor:
    """FreeInit's Eq. 27, with the shapes of `refine`."""
    low = torch.fft.ifftshift(mask, dim=FHW).to(z_noise)
    spectrum = torch.fft.fftn(z_noise, dim=FHW) * low + torch.fft.fftn(eta, dim=FHW) * (1 - low)
    return torch.fft.ifftn(spectrum, dim=FHW).real

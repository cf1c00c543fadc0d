"""The priors that need no search: plain Gaussian noise, and PYoCo's two (Ge et al., 2023)."""

import math

import torch
from torch import Tensor

from freqprior_fast.config import Options
from freqprior_fast.prior.noise import Generators, randn


def pyoco_weights(alpha: float) -> tuple[float, float]:
    """The weights of the inherited noise and of a frame's own: (α, 1) / √(1 + α²)."""
    norm = math.hypot(1, alpha)
    return alpha / norm, 1 / norm


def direct_prior(epsilon: Tensor, options: Options, generator: Generators) -> Tensor:
    """The prior made from the frames n_i of `epsilon`, (B, C, F, H, W). Float32, or float64 for float64.

    gaussian:     e_i = σ·n_i (Figure 1)
    mixed:        e_i = (α·shared + n_i) / √(1 + α²), with one float32 draw of (B, C, 1, H, W) (Eq. 6)
    progressive:  e_0 = n_0, e_i = (α·e_(i−1) + n_i) / √(1 + α²)
    """
    noise = epsilon if epsilon.dtype == torch.float64 else epsilon.float()
    inherited, own = pyoco_weights(options.alpha)
    match options.method:
        case "gaussian":
            return options.sigma * noise
        case "mixed":
            shared = randn(noise[:, :, :1].shape, generator, noise.device, torch.float32)
            return inherited * shared.to(noise.dtype) + own * noise
        case "progressive":
            frames = list(noise.unbind(2))
            for i in range(1, len(frames)):
                frames[i] = inherited * frames[i - 1] + own * frames[i]
            return torch.stack(frames, dim=2)
    raise ValueError(f"method {options.method!r} needs a search; pass 'gaussian', 'mixed' or 'progressive'")

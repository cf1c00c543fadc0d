"""Sampler steps as data: one row of coefficients a step, computed on the host in float64."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from freqprior_fast.config import check_choice
from freqprior_fast.ops.ddim_step import COLUMNS

Prediction = Literal["epsilon", "v_prediction", "sample"]


@dataclass(frozen=True, eq=False)
class StepTable:
    """N steps: the (N,) timesteps that the model is given, and their (N, 9) rows for `ops.ddim_step`."""

    timesteps: Tensor
    rows: Tensor
    stochastic: bool
    """Whether each step draws noise. DDIM does so for any eta > 0, even where the noise's weight is 0."""

    def __len__(self) -> int:
        return len(self.rows)


def ddim_table(
    timesteps: Tensor,
    alpha: Any,
    alpha_prev: Any,
    *,
    scale: Any = 1.0,
    scale_prev: Any = 1.0,
    eta: float = 0.0,
    prediction: Prediction = "epsilon",
    clip: float = math.inf,
    guidance: float = 1.0,
    second_order: bool = False,
) -> StepTable:
    """DDIM steps from ᾱ = `alpha[i]` to `alpha_prev[i]`, for latents z = √ᾱ·s·x0 + √(1 − ᾱ)·ε.

    z_prev = √ᾱ_prev·s_prev·x0 + √(1 − ᾱ_prev − σ²)·ε + σ·noise. The four per-step arguments are numbers
    or (N,) arrays; s is `scale`, and `clip` bounds s·x0. `timesteps` lies on the model's device.
    `second_order` extrapolates x0 from the step before, which makes it DPM-Solver++(2M).
    """
    check_choice("prediction_type", prediction, Prediction)
    alpha, alpha_prev, scale, scale_prev = (
        torch.as_tensor(values, device="cpu", dtype=torch.float64).expand(len(timesteps))
        for values in (alpha, alpha_prev, scale, scale_prev)
    )
    signal, spread = alpha.sqrt(), (1 - alpha).sqrt()
    # x0 and ε as combinations of the latents z and the model's output m.
    clean_z, clean_m, noise_z, noise_m = {
        "epsilon": (1 / signal, -spread / signal, 0.0, 1.0),
        "v_prediction": (signal, -spread, spread, signal),
        "sample": (0.0, 1.0, 1 / spread, -signal / spread),
    }[prediction]
    sigma = eta * ((1 - alpha_prev) / (1 - alpha) * (1 - alpha / alpha_prev)).sqrt() if eta else 0.0
    direction = (1 - alpha_prev - sigma**2).clamp(min=0).sqrt()
    next_clean = alpha_prev.sqrt() * scale_prev / scale

    momentum = torch.zeros_like(alpha)
    if second_order:
        stride = (alpha_prev.logit() - alpha.logit()) / 2  # in half log-SNR
        momentum[1:] = (next_clean * -torch.expm1(-stride) * stride)[1:] / (2 * stride[:-1])
        # A step to ᾱ = 1 is infinitely long, and stays first-order.
        momentum = momentum.nan_to_num(nan=0, posinf=0, neginf=0)

    columns = {
        "clean_z": clean_z,
        "clean_m": clean_m,
        "clip": clip,
        "next_clean": next_clean,
        "next_z": direction * noise_z,
        "next_m": direction * noise_m,
        "sigma": sigma,
        "momentum": momentum,
        "guidance": guidance,
    }
    rows = torch.stack([torch.zeros_like(alpha) + columns[name] for name in COLUMNS], dim=1)
    return StepTable(timesteps, rows, stochastic=eta > 0)


def long_steps(alphas_cumprod: Tensor, start: float, stop: float, count: int) -> tuple[Tensor, bool]:
    """How `search_steps` crosses the noise levels from timestep `start` to `stop` in `count` steps.

    Returns the `count` − 1 whole timesteps between the two, and whether the solver is of second order.
    """
    return torch.linspace(start, stop, count + 1, device="cpu")[1:-1].round().long(), False

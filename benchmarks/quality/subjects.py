"""The guided denoisers on which `search_steps` is studied: the demo model, and one that is exact."""

from dataclasses import dataclass
from typing import Any

import torch
from diffusers import DDIMScheduler
from torch import Tensor

from benchmarks.demo.clips import DIRECTIONS, FRAMES, prompt, spread_labels
from freqprior_fast import demo
from freqprior_fast.denoisers.fused import FusedModel
from freqprior_fast.prior.noise import randn
from freqprior_fast.sampling.search import Denoise

SIDE, PATHS = 16, 512
WIDTHS = (4.0, 3.0, 2.0, 1.5)  # of each channel's blob, in latents
STRENGTHS = (2.0, 1.0, 0.5, 0.25)  # root mean square; a fainter blob is settled at a lower noise level
GRAIN = 0.3


@dataclass(frozen=True)
class Subject:
    """`denoise` takes a batch like `noise`, and gives what `scheduler` expects."""

    name: str
    scheduler: Any
    noise: Tensor
    denoise: Denoise


def _noise(seeds: range, side: int) -> Tensor:
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return randn((len(seeds), 4, FRAMES, side, side), generators, torch.device("cpu"), torch.float32)


def demo_model(seeds: range, guidance: float) -> Subject:
    pipe, noise, labels = demo.load(), _noise(seeds, 8), spread_labels(seeds.stop)
    text, empty = pipe.encode_prompt([prompt(labels[seed]) for seed in seeds], "cpu", 1, True)
    arguments = {"encoder_hidden_states": torch.cat([empty, text]).repeat_interleave(FRAMES, 0)}
    model = FusedModel(pipe.unet, kernels=False)
    model.refresh(arguments, noise.shape, 2)
    unet = model.bind(arguments, noise.shape, 2)
    unet.load()

    def denoise(latents: Tensor, timestep: Tensor) -> Tensor:
        unconditional, conditional = unet(latents, unet.embed(timestep[None])[0]).chunk(2)
        return torch.lerp(unconditional, conditional, guidance)

    return Subject(f"demo, guidance {guidance:g}", pipe.scheduler, noise, denoise)


def blob_means() -> Tensor:
    """(4, PATHS, F·H·W): a Gaussian blob on each straight path. Path k heads in direction k mod 4."""
    u = torch.rand(PATHS, 3, generator=torch.Generator().manual_seed(0))
    velocity = torch.tensor([*DIRECTIONS.values()]).repeat(PATHS // 4, 1) * (0.4 + 0.6 * u[:, :1])
    time = torch.arange(FRAMES) - (FRAMES - 1) / 2
    centre = SIDE * (0.2 + 0.6 * u[:, None, 1:]) + time[:, None] * velocity[:, None]
    x, y = (torch.arange(SIDE) + 0.5 - centre[..., None]).square().unbind(2)
    squares = (x[..., None, :] + y[..., None]).flatten(1)
    means = torch.stack([torch.exp(-(squares / (2 * width**2)).clamp(max=20)) for width in WIDTHS])
    return means * torch.tensor(STRENGTHS)[:, None, None] / means.square().mean(-1, keepdim=True).sqrt()


def blobs(seeds: range, guidance: float, betas: str) -> Subject:
    """Each channel of x0 is one of its `blob_means`, plus white noise of size `GRAIN`.

    The prompt names the direction. The denoiser is the posterior mean of x0, in closed form.
    """
    scheduler = DDIMScheduler.from_pretrained(
        demo.FOLDER / "scheduler", beta_schedule=betas, prediction_type="sample"
    )
    means = blob_means()
    energy = means.square().sum(-1)[:, None]
    unasked = torch.arange(PATHS) % 4 != torch.tensor(seeds)[:, None] % 4

    def denoise(latents: Tensor, timestep: Tensor) -> Tensor:
        alpha = float(scheduler.alphas_cumprod[timestep])
        signal, variance = alpha**0.5, alpha * GRAIN**2 + 1 - alpha
        z = latents.flatten(2).transpose(0, 1)
        logits = (signal * z @ means.mT - alpha * energy / 2) / variance
        weights = torch.lerp(
            logits.softmax(-1), logits.masked_fill(unasked, -torch.inf).softmax(-1), guidance
        )
        mean = weights.hardshrink(1e-12) @ means  # subnormal weights would slow the product many times over
        clean = mean + signal * GRAIN**2 / variance * (z - signal * mean)
        return clean.transpose(0, 1).reshape(latents.shape)

    return Subject(f"blobs, {betas} betas", scheduler, _noise(seeds, SIDE), denoise)

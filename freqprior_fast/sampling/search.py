"""The search of Algorithm 1, and `search`, which runs it on any model."""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from freqprior_fast.config import Options, check_count, check_number
from freqprior_fast.errors import UnsupportedError
from freqprior_fast.prior.baselines import direct_prior
from freqprior_fast.prior.masks import low_pass_mask
from freqprior_fast.prior.noise import Generators, randn
from freqprior_fast.prior.refinement import check_latents, renoise_and_refine
from freqprior_fast.protocol import Arguments
from freqprior_fast.sampling.engine import one_call_on
from freqprior_fast.sampling.runner import Request
from freqprior_fast.sampling.schedule import SearchPass, check_signal, plan_pass
from freqprior_fast.sampling.session import Models, Session
from freqprior_fast.sampling.trace import nvtx_range

MOST_LATENTS = 2**27
"""The most values in a batch of latents: 512 videos of 16 × 512², or one of 2,048 frames at 1024²."""

Denoise = Callable[[Tensor, Tensor], Tensor]


def searches(options: Options) -> bool:
    """Whether these options call for any search pass."""
    return options.method in ("freqprior", "freeinit") and options.iterations > 0


def check_size(shape: tuple[int, ...], options: Options) -> None:
    """Refuse (B, C, F, H, W) latents that are too large, or that the user's mask does not fit."""
    if (count := torch.Size(shape).numel()) > MOST_LATENTS:
        raise ValueError(
            f"latents of shape {tuple(shape)} hold {count:,} values, and the limit is {MOST_LATENTS:,}; "
            "use a smaller batch, fewer frames or a smaller size"
        )
    if searches(options) and isinstance(options.low_pass, Tensor):
        low_pass_mask(options.low_pass, shape)


def find_noise(
    session: Session,
    epsilon: Tensor,
    plan: SearchPass | None,
    run_pass: Callable[[Tensor], Tensor],
    generator: Generators,
    frames: list[int] | None = None,
) -> Tensor:
    """Algorithm 1 up to the final generation, or the prior that needs no search (`plan` is then None).

    `run_pass` takes the sampler from its starting latents to z_t. Each draw's frames are taken in the
    order `frames`, if it is given. The result has the dtype of ε, and unit variance.
    """
    options = session.options
    if plan is None:
        direct = options.method not in ("freqprior", "freeinit")
        return direct_prior(epsilon, options, generator).to(epsilon.dtype) if direct else epsilon.clone()
    batch, *sample = epsilon.shape
    shape = epsilon.shape if options.method == "freeinit" else (batch, 4, *sample)
    refine = partial(
        renoise_and_refine,
        method=options.method,
        ratio=options.ratio,
        low_pass=options.low_pass,
        backend=options.backend,
    )
    noise = epsilon
    for iteration in range(options.iterations):
        with session.clock.stage("search"), nvtx_range(f"pass {iteration}"):
            z_t = run_pass(noise * plan.entry)
        with session.clock.stage("refine"):
            draws = randn(shape, generator, epsilon.device, torch.float32)
            if frames is not None:
                draws = draws[..., frames, :, :]
            refined = session.with_room(partial(refine, z_t, epsilon, plan.signal, plan.noise_weight, draws))
            noise = refined.latents.to(epsilon.dtype)
        session.used_backend(refined.backend, refined.reasons)
    return noise


@dataclass(frozen=True)
class CallableModel:
    """`denoise(latents, timestep)` as a `Model`, and as its own `Denoiser`. Captured only on request."""

    denoise: Denoise
    capture: bool
    name = "stock"

    def refresh(self, arguments: Arguments, shape: tuple[int, ...], copies: int) -> Hashable:
        if not self.capture:
            raise UnsupportedError("a callable may hold Python state; pass cuda_graph=True if it holds none")
        return None

    def bind(self, arguments: Arguments, shape: tuple[int, ...], copies: int) -> "CallableModel":
        return self

    def derives_from(self, name: str) -> bool:
        return False

    def load(self) -> None:
        pass

    def embed(self, timesteps: Tensor) -> Tensor:
        return timesteps

    def __call__(self, latents: Tensor, time: Tensor) -> Tensor:
        return self.denoise(latents.clone(), time)


@contextmanager
def callable_session(denoise: Denoise, options: Options, like: Tensor) -> Iterator[Session]:
    """A session on `denoise`, for latents with the device and dtype of `like`. Nothing outlives it."""
    models = Models(CallableModel(denoise, capture=options.cuda_graph is True))
    with one_call_on(like.device):
        session = Session(options, like.device, like.dtype, lambda: models)
        try:
            yield session
        finally:
            session.distrust()
            session.engine.release()


def _checked(denoise: Denoise, latents: Tensor, timestep: Tensor) -> Tensor:
    output = denoise(latents, timestep)
    if isinstance(output, Tensor) and output.ndim == 5 and len(output) == len(latents):
        return output
    found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
    raise ValueError(f"denoise returned {found}; return the guided output, of shape {tuple(latents.shape)}")


@torch.no_grad()
def search(
    denoise: Denoise,
    noise: Tensor,
    scheduler: Any,
    *,
    num_inference_steps: int,
    eta: float = 0.0,
    generator: Generators = None,
    **options: Any,
) -> Tensor:
    """The prior z_T for any model, from ε = `noise`. Both are (B, C, F, H, W), with unit variance.

    `denoise(latents, timestep)` gets latents after `scale_model_input` and a 0-d tensor on their device,
    and returns the guided output. The diffusers `scheduler` is left as it was. `options` are `enable`'s.
    """
    settings = Options(**options)
    if not callable(denoise):
        raise ValueError(f"denoise is a {type(denoise).__name__}; pass a function of (latents, timestep)")
    check_latents("noise", noise)
    check_size(noise.shape, settings)
    check_count("num_inference_steps", num_inference_steps, 1)
    check_number("eta", eta, 0)
    plan = None
    if searches(settings):
        check_signal(scheduler)
        scheduler = copy.deepcopy(scheduler)
        scheduler.set_timesteps(num_inference_steps, device=noise.device)
        plan = plan_pass(scheduler, settings, eta=eta)

    def run_pass(latents: Tensor) -> Tensor:
        assert plan is not None
        if plan.table is not None:
            return session.sample(
                Request(latents, 1, {}, plan.table.timesteps),
                plan.table,
                lambda _, dtype: randn(noise.shape, generator, noise.device, dtype),
            )
        scheduler.set_timesteps(num_inference_steps, device=noise.device)
        accepted = inspect.signature(scheduler.step).parameters
        extra = {name: value for name, value in (("eta", eta), ("generator", generator)) if name in accepted}
        for index, timestep in enumerate(scheduler.timesteps[: plan.calls]):
            with nvtx_range(f"step {index}"):
                scaled = scheduler.scale_model_input(latents, timestep)
                output = session.predict(Request(scaled, 1, {}, scheduler.timesteps), index)
                latents = scheduler.step(output, timestep, latents, **extra, return_dict=False)[0]
        return latents

    with callable_session(partial(_checked, denoise), settings, noise) as session:
        return find_noise(session, noise, plan, run_pass, generator)

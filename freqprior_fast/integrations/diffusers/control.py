"""What the pipeline's own loop calls in place of its ControlNet."""

from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from freqprior_fast.denoisers.controlnet import Control, FusedControlNet
from freqprior_fast.errors import UnsupportedError
from freqprior_fast.integrations.diffusers.call import Call
from freqprior_fast.integrations.diffusers.families import uncompiled, why_not_unwrapped
from freqprior_fast.sampling.proofs import without_compiling
from freqprior_fast.sampling.runner import lasting


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _last_frames(residuals: list[Tensor]) -> Tensor:
    return torch.cat([residual[-1].flatten() for residual in residuals])


class ControlStandIn:
    """Answers one run's calls of `pipe.controlnet`, on the fused blocks where the loop is diffusers' own.

    That loop changes the frames and the prompt only through a callback.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._compared = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._call
        if call.session.options.denoiser != "stock":
            if call.known:
                return call.session.with_room(partial(self._answer, *args, **kwargs))
            call.session.pass_over("controlnet", "the pipeline has a loop of its own")
        return call.session.with_room(partial(call.pipe.controlnet, *args, **kwargs))

    def _answer(self, sample: Tensor, timestep: Tensor, **kwargs: Any) -> Any:
        session, scales = self._call.session, _listed(kwargs["conditioning_scale"])
        if not all(isinstance(scale, Real) for scale in scales):
            session.pass_over("controlnet", "a conditioning scale is not a plain number")
        elif control := session.while_trusted("controlnet", partial(self._proven, sample, timestep, kwargs)):
            *skips, middle = control(sample, timestep, scales, kwargs["guess_mode"])
            return skips, middle
        return self._call.pipe.controlnet(sample, timestep, **kwargs)

    def _proven(self, sample: Tensor, timestep: Tensor, kwargs: dict[str, Any]) -> Control | None:
        session, module = self._call.session, self._call.pipe.controlnet
        if not session.affords("controlnet"):
            return None
        try:
            control = self._bind(sample, kwargs)
        except UnsupportedError as reason:
            session.pass_over("controlnet", str(reason))
            return None
        several = getattr(uncompiled(module), "nets", None)
        nets = several or [module]
        ones = [1.0] * len(nets)  # this step's own scale may be 0

        def oracle() -> Tensor:
            skips, middle = module(
                sample, timestep, **kwargs | {"conditioning_scale": ones if several else 1.0}
            )
            return _last_frames([*skips, middle])

        def candidate() -> Tensor:
            return _last_frames(control(sample, timestep, ones, kwargs["guess_mode"]))

        case = (*(str(dict(net.config)) for net in nets), sample.shape, sample.dtype, sample.device)
        holds = session.holds("controlnet", case, partial(without_compiling, oracle), candidate)
        return control if holds else None

    def _bind(self, sample: Tensor, kwargs: dict[str, Any]) -> Control:
        pipe, session = self._call.pipe, self._call.session
        module, frames = pipe.controlnet, _listed(kwargs["controlnet_cond"])
        if reason := why_not_unwrapped(module):
            raise UnsupportedError(reason)
        text, videos = kwargs["encoder_hidden_states"], sample.ndim == 5
        prompts, batches = (
            (len(sample) * sample.shape[2], (1, len(sample))) if videos else (len(sample), (len(sample),))
        )
        if len(text) != prompts or any(len(each) not in batches for each in frames):
            raise UnsupportedError("it needs a prompt and a conditioning frame for each frame of the batch")
        guided = not videos and pipe.do_classifier_free_guidance and not kwargs["guess_mode"]
        # Comparing waits for the device, so a run does it once, and not after each callback.
        paired = guided and not self._compared and all(torch.equal(*each.chunk(2)) for each in frames)
        self._compared = True
        make = partial(FusedControlNet, module, kernels=session.kernels)
        fused = session.engine.keep(("controlnet", id(module), session.kernels), make)
        with session.clock.stage("load"), lasting():
            return fused.bind(text, frames, kwargs.get("conditioning_mask"), 2 if paired else 1)

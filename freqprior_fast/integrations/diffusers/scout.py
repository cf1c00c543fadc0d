"""The first run of a call: the pipeline prepares its conditioning and noise, and is stopped before a step."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from freqprior_fast.errors import UnsupportedError
from freqprior_fast.integrations.diffusers.call import Call, Stop, hidden_bar
from freqprior_fast.integrations.diffusers.network import split_call
from freqprior_fast.integrations.diffusers.overlay import Getters, constants, overlay
from freqprior_fast.integrations.diffusers.undo import lora_scales_restored
from freqprior_fast.prior.noise import Generators

ENCODERS = (
    "encode_prompt",
    "_encode_prompt_free_noise",
    "prepare_ip_adapter_image_embeds",
    "prepare_video",
    "prepare_image",
)
"""The methods that turn prompts and images into conditioning. They run once a call."""


@dataclass
class Scouted:
    """What the pipeline had prepared when its loop was about to start."""

    encoded: list[tuple[str, Any]] = field(default_factory=list)
    """The results of `ENCODERS`, in the order of their calls."""
    start: Tensor | None = None
    """The result of `prepare_latents`: ε times `init_noise_sigma`."""
    generator: Generators = None
    step_kwargs: dict[str, Any] = field(default_factory=dict)
    progress_total: int = 0
    arguments: dict[str, Any] | None = None
    """The network's arguments, where the loop is plain."""
    copies: int = 1


def no_noise(pipe: Any) -> UnsupportedError:
    return UnsupportedError(
        f"{type(pipe).__name__}.__call__ does not take its noise from self.prepare_latents and then denoise "
        "it, so there is no place to put the prior; have it do so, or use freqprior_fast.search"
    )


def scout_getters(call: Call, found: Scouted) -> Getters:
    """The hooks of a run that fills `found`, and raises `Stop` with no step taken."""
    pipe = call.pipe
    wants_arguments = call.known and call.family.plain_loop

    def encode(name: str, *args: Any, **kwargs: Any) -> Any:
        def attempt() -> Any:
            with lora_scales_restored(pipe):
                return getattr(pipe, name)(*args, **kwargs)

        result = call.session.with_room(attempt)
        if found.start is None:
            found.encoded.append((name, result))
        return call.lend(result)

    def prepare_latents(*args: Any, **kwargs: Any) -> Tensor:
        found.generator = kwargs.get("generator", args[7] if len(args) > 7 else None)
        found.start = pipe.prepare_latents(*args, **kwargs)
        return call.lend(found.start)

    def prepare_extra_step_kwargs(*args: Any, **kwargs: Any) -> dict[str, Any]:
        found.step_kwargs = pipe.prepare_extra_step_kwargs(*args, **kwargs)
        return found.step_kwargs

    def progress_bar(iterable: Any = None, total: int | None = None) -> Any:
        found.progress_total = total or (len(iterable) if hasattr(iterable, "__len__") else 0)
        return hidden_bar(iterable, total)

    def scale_model_input(*args: Any, **kwargs: Any) -> Tensor:
        if found.start is not None and not wants_arguments:
            raise Stop
        return pipe.scheduler.scale_model_input(*args, **kwargs)

    def network(*args: Any, **kwargs: Any) -> Any:
        if found.start is None:
            raise no_noise(pipe)
        if wants_arguments:
            sample, _, found.arguments = split_call(call.network, args, kwargs)
            found.copies = len(sample) // len(found.start)
        raise Stop

    return constants(
        **{name: partial(encode, name) for name in ENCODERS if hasattr(pipe, name)},
        prepare_latents=prepare_latents,
        prepare_extra_step_kwargs=prepare_extra_step_kwargs,
        progress_bar=progress_bar,
    ) | {
        "scheduler": lambda: overlay(pipe.scheduler, scale_model_input=scale_model_input),
        call.family.network: lambda: overlay(call.network, __call__=network),
    }

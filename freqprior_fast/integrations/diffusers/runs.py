"""The three ways in which a pipeline's `__call__` is run: to scout, for a search pass, and to the end.

Each hands that function an overlay of the pipeline as `self`, so the pipeline itself is never patched.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor
from tqdm.auto import tqdm

from freqprior_fast.arguments import map_tensors
from freqprior_fast.errors import UnsupportedError
from freqprior_fast.integrations.diffusers import frames
from freqprior_fast.integrations.diffusers.families import Family
from freqprior_fast.integrations.diffusers.network import StandIn, position, split_call, table_step
from freqprior_fast.integrations.diffusers.overlay import Getters, Overlay, overlay, unwrap
from freqprior_fast.integrations.diffusers.undo import lora_scales_restored, restored_if_cut_short
from freqprior_fast.prior.noise import Generators
from freqprior_fast.sampling.schedule import SearchPass, is_stock
from freqprior_fast.sampling.session import Session

CALLBACKS = ("callback_on_step_end", "callback")
ENCODERS = (
    "encode_prompt",
    "_encode_prompt_free_noise",
    "prepare_ip_adapter_image_embeds",
    "prepare_video",
    "prepare_image",
)
"""The methods that turn prompts and images into conditioning. They run once a call."""


class Stop(BaseException):
    """Leaves a pipeline's call early. It is no `Exception`, so that a subclass's handlers let it by."""

    def __init__(self, latents: Tensor | None = None) -> None:
        self.latents = latents


@dataclass
class Scouted:
    """What the pipeline had prepared when its loop was about to start."""

    start: Tensor | None = None
    """The result of `prepare_latents`: ε times `init_noise_sigma`."""
    generator: Generators = None
    step_kwargs: dict[str, Any] = field(default_factory=dict)
    progress_total: int = 0
    arguments: dict[str, Any] | None = None
    """The network's arguments, where the loop is plain."""
    copies: int = 1
    encoded: list[tuple[str, Any]] = field(default_factory=list)


@dataclass
class Runs:
    """`function(pipe, *args, **kwargs)`, where `known` says that `function` is diffusers' own."""

    pipe: Any
    family: Family
    session: Session
    function: Callable[..., Any]
    known: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    scouted: Scouted = field(default_factory=Scouted)

    def _run(self, getters: Getters, **overrides: Any) -> Any:
        pipe, session = self.pipe, self.session
        getters.setdefault("_execution_device", lambda: session.device)  # stock walks every module for it
        with restored_if_cut_short(pipe):
            return self.function(
                Overlay(pipe, getters, rebind=not self.known), *self.args, **self.kwargs | overrides
            )

    def scout(self, getters: Getters) -> Any:
        """Fill `scouted` and raise `Stop`, with no step taken. `getters` gains the hooks for that."""
        pipe, found = self.pipe, self.scouted
        wants_arguments = self.known and self.family.plain_loop

        def encode(name: str, *args: Any, **kwargs: Any) -> Any:
            def attempt() -> Any:
                with lora_scales_restored(pipe):
                    return getattr(pipe, name)(*args, **kwargs)

            result = self.session.with_room(attempt)
            if found.start is None:
                found.encoded.append((name, result))
            return self._copy(result)

        def prepare_latents(*args: Any, **kwargs: Any) -> Tensor:
            found.generator = kwargs.get("generator", args[7] if len(args) > 7 else None)
            found.start = pipe.prepare_latents(*args, **kwargs)
            return found.start.clone()

        def prepare_extra_step_kwargs(*args: Any, **kwargs: Any) -> dict[str, Any]:
            found.step_kwargs = pipe.prepare_extra_step_kwargs(*args, **kwargs)
            return found.step_kwargs

        def progress_bar(iterable: Any = None, total: int | None = None) -> Any:
            found.progress_total = total or (len(iterable) if hasattr(iterable, "__len__") else 0)
            return _no_bar(iterable, total)

        def scale_model_input(*args: Any, **kwargs: Any) -> Tensor:
            if found.start is not None and not wants_arguments:
                raise Stop
            return pipe.scheduler.scale_model_input(*args, **kwargs)

        def network(*args: Any, **kwargs: Any) -> Any:
            if found.start is None:
                raise self.no_noise()
            if wants_arguments:
                sample, _, found.arguments = split_call(self._network(), args, kwargs)
                found.copies = len(sample) // len(found.start)
            raise Stop

        getters |= {name: partial(partial, encode, name) for name in ENCODERS if hasattr(pipe, name)}
        getters |= {
            "prepare_latents": lambda: prepare_latents,
            "prepare_extra_step_kwargs": lambda: prepare_extra_step_kwargs,
            "progress_bar": lambda: progress_bar,
            "scheduler": lambda: overlay(pipe.scheduler, scale_model_input=scale_model_input),
            self.family.network: lambda: overlay(self._network(), __call__=network),
        }
        return self._run(getters)

    def no_noise(self) -> UnsupportedError:
        return UnsupportedError(
            f"{type(self.pipe).__name__}.__call__ does not take its noise from self.prepare_latents and then "
            "denoise it, so there is no place to put the prior; have it do so, or use freqprior_fast.search"
        )

    def search_pass(self, latents: Tensor, plan: SearchPass, on_step: Callable[[], None]) -> Tensor:
        """z_t, by the pipeline's own loop: whatever conditions the video conditions the search."""
        pipe, taken = self.pipe, 0
        replaced: dict[str, Any] = {}
        if plan.share and plan.table is not None:
            advance = table_step(plan.table, latents)
            # ControlNet reads its guidance window off the length, so the pass keeps its share of it.
            short = plan.table.timesteps
            padding = short[-1:].expand(round(len(short) / plan.share) - len(short))
            replaced = {
                "timesteps": torch.cat([short, padding]),
                "scale_model_input": lambda sample, _: sample,
            }

        def step(output: Tensor, timestep: Any, sample: Tensor, *args: Any, **kwargs: Any) -> Any:
            nonlocal taken
            if replaced:
                result = SchedulerOutput(prev_sample=advance(taken, output, sample))
            else:
                result = scheduler_step(output, timestep, sample, *args, **kwargs)
            taken += 1
            on_step()
            if taken == plan.calls:
                raise Stop(result[0])
            return result

        def cut_short(*args: Any, **kwargs: Any) -> None:
            raise Stop

        scheduler_step = self._unsynchronised_step()
        getters = self._loop_getters(latents, self._stand_in(latents), step, replaced)
        getters |= {"progress_bar": lambda: _no_bar, "decode_latents": lambda: cut_short}
        final_only = {name: None for name in (*CALLBACKS, "denoising_end") if name in self.kwargs}
        z_t = None
        try:
            self._run(getters, **final_only)
        except Stop as stop:
            z_t = stop.latents
        # What a finished call would do: a feature cache must not carry over into the next pass.
        getattr(self._network(), "_reset_stateful_cache", lambda: None)()
        if z_t is None:
            if getattr(pipe, "interrupt", False):
                raise InterruptedError("the pipeline was interrupted during the search")
            raise UnsupportedError(
                f"{type(pipe).__name__}'s loop ended after {taken} of a search pass's {plan.calls} steps; "
                "have it call self.scheduler.step once for each timestep, or use freqprior_fast.search"
            )
        return z_t if z_t.ndim == 5 else z_t.unflatten(0, (len(latents), -1)).transpose(1, 2)

    def generate(self, latents: Tensor, bar: Any, interrupted: bool) -> Any:
        """The call as the user made it, from `latents`, carrying on the progress bar `bar`."""
        pipe, session = self.pipe, self.session
        stand_in = self._stand_in(latents)

        def watched(callback: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    return callback(*map(unwrap, args), **kwargs)
                finally:
                    stand_in.disturb()

            return overlay(callback, __call__=call)

        @contextmanager
        def closing() -> Iterator[Any]:
            yield bar.shown
            bar.close()

        def progress_bar(iterable: Any = None, total: int | None = None) -> Any:
            if interrupted:
                pipe._interrupt = True  # the call has just cleared it
            return closing() if iterable is None else _ticking(iterable, bar.shown)

        def postprocess(*args: Any, **kwargs: Any) -> Any:
            with session.clock.stage("decode"):
                return session.with_room(
                    partial(frames.postprocess_video, pipe.video_processor, *args, **kwargs)
                )

        getters = self._loop_getters(latents, stand_in, self._unsynchronised_step(), {})
        getters |= {
            "progress_bar": lambda: progress_bar,
            "decode_latents": lambda: partial(frames.decode_latents, pipe, session),
            "video_processor": lambda: overlay(pipe.video_processor, postprocess_video=postprocess),
        }
        callbacks = {
            name: watched(self.kwargs[name]) for name in CALLBACKS if self.kwargs.get(name) is not None
        }
        return self._run(getters, **callbacks)

    def _network(self) -> Any:
        return getattr(self.pipe, self.family.network)

    def _stand_in(self, latents: Tensor) -> StandIn:
        return StandIn(self.session, len(latents), self.known)

    def _copy(self, encoded: Any) -> Any:
        """Diffusers' loops change only the containers; another may change the tensors too."""
        return map_tensors((lambda tensor: tensor) if self.known else torch.clone, encoded)

    def _unsynchronised_step(self) -> Callable[..., Any]:
        """The scheduler's `step`. DDIM and PNDM index host tables, so a device timestep would stall them."""
        pipe = self.pipe
        schedule: Tensor | None = None
        on_host: list[int] = []

        def step(output: Tensor, timestep: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal schedule, on_host
            scheduler = pipe.scheduler
            index = position(timestep, scheduler.timesteps)
            if index is not None and is_stock(scheduler, "DDIMScheduler", "PNDMScheduler"):
                if schedule is not scheduler.timesteps:
                    schedule, on_host = scheduler.timesteps, scheduler.timesteps.tolist()
                timestep = on_host[index]
            return scheduler.step(output, timestep, *args, **kwargs)

        return step

    def _loop_getters(
        self, latents: Tensor, stand_in: StandIn, step: Callable[..., Any], replaced: dict[str, Any]
    ) -> Getters:
        """The hooks of a run that follows the scout: its conditioning again, our noise and our denoiser."""
        pipe, found = self.pipe, self.scouted
        encoded, unused = list(found.encoded), [latents]

        def encode(name: str, *args: Any, **kwargs: Any) -> Any:
            if encoded and encoded[0][0] == name:
                return self._copy(encoded.pop(0)[1])
            return getattr(pipe, name)(*args, **kwargs)

        def prepare_latents(*args: Any, **kwargs: Any) -> Tensor:
            if not unused:
                raise UnsupportedError(
                    f"{type(pipe).__name__}.__call__ asks for noise twice, and only the first would be the "
                    "prior; have each generation go through the stock __call__"
                )
            return unused.pop()

        def network() -> Any:
            module = self._network()
            timesteps = replaced.get("timesteps", pipe.scheduler.timesteps)
            return overlay(module, __call__=partial(stand_in, module, timesteps))

        def controlnet() -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                return self.session.with_room(partial(pipe.controlnet, *args, **kwargs))

            return overlay(pipe.controlnet, __call__=call)

        def scheduler() -> Any:
            signed = wraps(pipe.scheduler.step)(partial(step))  # loops read its signature
            return overlay(pipe.scheduler, step=signed, **replaced)

        return {name: partial(partial, encode, name) for name, _ in encoded} | {
            "prepare_latents": lambda: prepare_latents,
            # A subclass may make a generator on each run; the draws must go on from the first one.
            "prepare_extra_step_kwargs": lambda: (
                lambda *args, **kwargs: (
                    dict(found.step_kwargs) or pipe.prepare_extra_step_kwargs(*args, **kwargs)
                )
            ),
            "scheduler": scheduler,
            "controlnet": controlnet,
            self.family.network: network,
        }


def _no_bar(iterable: Any = None, total: int | None = None) -> Any:
    return tqdm(iterable, total=total, disable=True)


def _ticking(iterable: Iterable[Any], bar: Any) -> Iterator[Any]:
    for item in iterable:
        yield item
        bar.update()

"""One call of a pipeline with FreqPrior: scout, search, and generate."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from freqprior_fast.integrations.diffusers import families, loops
from freqprior_fast.integrations.diffusers.call import Call, Stop
from freqprior_fast.integrations.diffusers.overlay import constants
from freqprior_fast.integrations.diffusers.scout import Scouted, no_noise, scout_getters
from freqprior_fast.prior.noise import randn
from freqprior_fast.sampling.runner import Request
from freqprior_fast.sampling.schedule import SearchPass, check_signal, plan_pass
from freqprior_fast.sampling.search import find_noise, searches
from freqprior_fast.sampling.session import Session
from freqprior_fast.sampling.trace import Pace


class Found(BaseException):
    """Carries the prior out of a call that wants nothing else, through any subclass's code."""

    def __init__(self, prior: Tensor) -> None:
        self.prior = prior


def take_over(
    pipe: Any, kind: type, session: Session, args: tuple[Any, ...], kwargs: dict[str, Any], prior_only: bool
) -> Any:
    """`kind.__call__(pipe, *args, **kwargs)`, from the prior. `prior_only` raises `Found` instead."""
    stock = families.stock_class(pipe)
    known = kind.__call__ is stock.__call__
    args, kwargs, arguments = _by_name(kind.__call__, args, kwargs)
    families.check_pipeline(pipe, session.options)
    if known:
        families.check_call(pipe, arguments, session.options)
    call, found = Call(pipe, families.family_of(pipe), session, kind.__call__, known, args, kwargs), Scouted()
    getters = scout_getters(call, found)
    handed_over = False

    # A subclass that only wraps the stock call runs once, and the search happens inside its `super()` call.
    def hand_over(*args: Any, **kwargs: Any) -> Any:
        nonlocal handed_over
        handed_over = True
        for name in getters.keys() - {"__class__", "_hand_over"}:
            del getters[name]
        session.distrust()
        return take_over(pipe, stock, session, args, kwargs, prior_only)

    if not known:
        getters |= constants(__class__=_handing_over(kind, stock), _hand_over=hand_over)
    try:
        result = call.run(getters)
    except Stop:
        pass
    else:
        if handed_over:
            return result
        raise no_noise(pipe)
    finally:
        getters.clear()  # they and `hand_over` hold each other, and through it the pipeline
    return _search_and_generate(call, found, arguments, prior_only)


@cache
def _handing_over(kind: type, stock: type) -> type:
    """`kind`, with a class slipped in just above `stock` that catches `super().__call__`."""

    def caught(view: Any, *args: Any, **kwargs: Any) -> Any:
        return view._hand_over(*args, **kwargs)

    catcher = type(stock.__name__, (stock,), {"__call__": caught})
    return type(kind.__name__, (kind, catcher), {"__module__": kind.__module__})


def _by_name(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
    """The same call with its arguments given by name where they can be; and all of them, with defaults."""
    signature = inspect.signature(function)
    bound = signature.bind(None, *args, **kwargs)
    bound.apply_defaults()
    named = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    if len(args) <= len(named):
        args, kwargs = (), dict(zip(named, args, strict=False)) | kwargs
    return args, kwargs, bound.arguments


def _search_and_generate(call: Call, found: Scouted, arguments: dict[str, Any], prior_only: bool) -> Any:
    pipe, session = call.pipe, call.session
    options, start = session.options, found.start
    assert start is not None
    if not call.known or arguments["latents"] is not None:
        families.check_shape(pipe, tuple(start.shape), options)
    plan = None
    if searches(options):
        check_signal(pipe.scheduler)
        guidance = float(arguments["guidance_scale"]) if call.known else 1.0
        plan = plan_pass(pipe.scheduler, options, eta=found.step_kwargs.get("eta", 0.0), guidance=guidance)
    sigma = pipe.scheduler.init_noise_sigma
    epsilon = start / sigma
    frames = _repeated_frames(epsilon) if plan and getattr(pipe, "free_noise_enabled", False) else None
    rescaled = bool(arguments.get("guidance_rescale"))

    searched = options.iterations * plan.calls if plan else 0
    bar = loops.Bar(pipe, searched + (0 if prior_only else found.progress_total))
    try:
        try:
            with torch.no_grad():
                run_pass = partial(_run_pass, call, found, plan, bar, rescaled)
                prior = find_noise(session, epsilon, plan, run_pass, found.generator, frames)
        except InterruptedError:
            if prior_only or not getattr(pipe, "interrupt", False):
                raise
            prior = epsilon
        if prior_only:
            raise Found(prior)
        unrefined = plan is None and options.method in ("freqprior", "freeinit")
        with session.clock.stage("generate"):
            return loops.generate(call, found, start if unrefined else prior * sigma, bar)
    finally:
        bar.close()


def _run_pass(
    call: Call, found: Scouted, plan: SearchPass | None, bar: loops.Bar, rescaled: bool, latents: Tensor
) -> Tensor:
    """A pass as replays of the whole step where a table can hold it, and by the pipeline's loop otherwise."""
    assert plan is not None
    if (
        plan.table is None
        or found.arguments is None
        or rescaled
        or found.step_kwargs.keys() - {"eta", "generator"}
    ):
        return loops.search_pass(call, found, latents, plan, bar)
    batch, channels, frames, height, width = latents.shape
    generator = found.step_kwargs.get("generator")

    def draw(_: int, dtype: torch.dtype) -> Tensor:
        if not call.family.steps_on_frames:
            return randn(latents.shape, generator, latents.device, dtype)
        noise = randn((batch * frames, channels, height, width), generator, latents.device, dtype)
        return noise.unflatten(0, (batch, frames)).transpose(1, 2)

    pace = Pace(call.session.device, bar.shown.update)
    request = Request(latents, found.copies, found.arguments, plan.table.timesteps)
    z_t = call.session.sample(request, plan.table, draw, pace)
    pace.finish()
    loops.check_interrupt(call.pipe)
    return z_t


def _repeated_frames(epsilon: Tensor) -> list[int]:
    """For each frame, the first that equals it. FreeNoise repeats frames of ε, and so must our draws."""
    frames = epsilon.detach().transpose(0, 2).cpu().double().numpy()
    first: dict[bytes, int] = {}
    return [first.setdefault(frame.tobytes(), index) for index, frame in enumerate(frames)]

"""One call of a pipeline with FreqPrior: scout, search, and generate."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor

from freqprior_fast.integrations.diffusers.families import check_call, check_shape, family_of, stock_class
from freqprior_fast.integrations.diffusers.overlay import Getters
from freqprior_fast.integrations.diffusers.runs import Runs, Stop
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
    stock = stock_class(pipe)
    function = kind.__call__
    known = function is stock.__call__
    args, kwargs, arguments = _by_name(function, args, kwargs)
    if known:
        check_call(pipe, arguments, session.options)
    runs = Runs(pipe, family_of(pipe), session, function, known, args, kwargs)

    # A subclass that only wraps the stock call runs once, and the search happens inside its `super()` call.
    getters: Getters = {}
    handed_over = False

    def hand_over(*args: Any, **kwargs: Any) -> Any:
        nonlocal handed_over
        handed_over = True
        for name in getters.keys() - {"__class__", "_hand_over"}:
            del getters[name]
        session.distrust()
        return take_over(pipe, stock, session, args, kwargs, prior_only)

    if not known:
        getters |= {"__class__": lambda: _handing_over(kind, stock), "_hand_over": lambda: hand_over}
    try:
        result = runs.scout(getters)
    except Stop:
        pass
    else:
        if handed_over:
            return result
        raise runs.no_noise()
    return _search_and_generate(runs, arguments, prior_only)


@cache
def _handing_over(kind: type, stock: type) -> type:
    """`kind`, with a class slipped in just above `stock` that catches `super().__call__`."""

    def call(view: Any, *args: Any, **kwargs: Any) -> Any:
        return view._hand_over(*args, **kwargs)

    catcher = type(stock.__name__, (stock,), {"__call__": call})
    return type(kind.__name__, (kind, catcher), {"__module__": kind.__module__})


def _by_name(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
    """The same call with as many arguments as possible given by name, and all of them with defaults."""
    signature = inspect.signature(function)
    bound = signature.bind(None, *args, **kwargs)
    bound.apply_defaults()
    named = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    if len(args) <= len(named):
        args, kwargs = (), dict(zip(named, args, strict=False)) | kwargs
    return args, kwargs, bound.arguments


class _Bar:
    """The pipeline's own progress bar, opened once for the search and the generation."""

    def __init__(self, pipe: Any, total: int) -> None:
        stack = ExitStack()
        self.shown = stack.enter_context(pipe.progress_bar(total=total))
        self.close = stack.close


def _search_and_generate(runs: Runs, arguments: dict[str, Any], prior_only: bool) -> Any:
    pipe, session, found = runs.pipe, runs.session, runs.scouted
    options, start = session.options, found.start
    assert start is not None
    if not runs.known or arguments["latents"] is not None:
        check_shape(pipe, tuple(start.shape), options)
    plan = None
    if searches(options):
        check_signal(pipe.scheduler)
        guidance = float(arguments["guidance_scale"]) if runs.known else 1.0
        plan = plan_pass(pipe.scheduler, options, eta=found.step_kwargs.get("eta", 0.0), guidance=guidance)
    sigma = pipe.scheduler.init_noise_sigma
    epsilon = start / sigma

    searched = options.iterations * plan.calls if plan else 0
    bar = _Bar(pipe, searched + (0 if prior_only else found.progress_total))
    try:
        run_pass = _pass_runner(runs, arguments, plan, bar.shown.update)
        frames = _repeated_frames(epsilon) if plan and getattr(pipe, "free_noise_enabled", False) else None
        try:
            with torch.no_grad():
                prior = find_noise(session, epsilon, plan, run_pass, found.generator, frames)
        except InterruptedError:
            if prior_only or not getattr(pipe, "interrupt", False):
                raise
            prior = epsilon
        if prior_only:
            raise Found(prior)
        unchanged = plan is None and options.method in ("freqprior", "freeinit")
        with session.clock.stage("generate"):
            return runs.generate(
                start if unchanged else prior * sigma, bar, getattr(pipe, "interrupt", False)
            )
    finally:
        bar.close()


def _pass_runner(
    runs: Runs, arguments: dict[str, Any], plan: SearchPass | None, on_step: Callable[[], Any]
) -> Callable[[Tensor], Tensor]:
    """A pass as replays of the whole step where the loop is plain, and by the pipeline's loop otherwise."""
    pipe, session, found = runs.pipe, runs.session, runs.scouted
    plain = (
        found.arguments is not None
        and not arguments.get("guidance_rescale")
        and found.step_kwargs.keys() <= {"eta", "generator"}
    )

    def run_pass(latents: Tensor) -> Tensor:
        assert plan is not None
        if not plain or plan.table is None or found.arguments is None:
            return runs.search_pass(latents, plan, on_step)
        batch, channels, frames, height, width = latents.shape
        generator = found.step_kwargs.get("generator")

        def draw(_: int, dtype: torch.dtype) -> Tensor:
            if not runs.family.steps_on_frames:
                return randn(latents.shape, generator, latents.device, dtype)
            noise = randn((batch * frames, channels, height, width), generator, latents.device, dtype)
            return noise.unflatten(0, (batch, frames)).transpose(1, 2)

        pace = Pace(session.device, on_step)
        request = Request(latents, found.copies, found.arguments, plan.table.timesteps)
        z_t = session.sample(request, plan.table, draw, pace)
        pace.finish()
        if getattr(pipe, "interrupt", False):
            raise InterruptedError("the pipeline was interrupted during the search")
        return z_t

    return run_pass


def _repeated_frames(epsilon: Tensor) -> list[int]:
    """For each frame, the first that equals it. FreeNoise repeats frames of ε, and so must our draws."""
    frames = epsilon.transpose(0, 2).cpu().double().numpy()
    first: dict[bytes, int] = {}
    return [first.setdefault(frame.tobytes(), index) for index, frame in enumerate(frames)]

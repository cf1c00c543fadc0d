"""`enable`, `disable`, `find_prior` and `report`."""

import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from freqprior_fast.config import Options
from freqprior_fast.denoisers.fused import FusedModel
from freqprior_fast.denoisers.stock import StockModel, has_hooks
from freqprior_fast.integrations.diffusers.families import (
    check_pipeline,
    family_of,
    stock_class,
    uncompiled,
    why_not_unwrapped,
)
from freqprior_fast.integrations.diffusers.takeover import Found, take_over
from freqprior_fast.memory import out_of_memory
from freqprior_fast.sampling.engine import Engine, one_call_on, one_call_with, release_all
from freqprior_fast.sampling.session import Models, Session
from freqprior_fast.sampling.trace import Report

Pipeline = TypeVar("Pipeline")


@dataclass
class _State:
    original: type
    options: Options
    engine: Engine = field(default_factory=Engine)
    placement: Hashable = None
    """Which network the engine's caches were made for, and where it lay."""
    report: Report | None = None


# Kept beside the pipeline, so that copying, pickling and saving it never meet a graph.
_states: "weakref.WeakKeyDictionary[Any, _State]" = weakref.WeakKeyDictionary()


def enable(pipe: Pipeline, **options: Any) -> Pipeline:
    """Make `pipe(...)` start from the FreqPrior noise, on the fastest path that is right. Returns `pipe`.

    Calling again replaces the options, which docs/api.md lists. No other pipeline is affected.
    """
    settings = Options(**options)
    check_pipeline(pipe, settings)
    with one_call_with([pipe]):
        if pipe not in _states:
            _states[pipe] = _State(type(pipe), settings)
            pipe.__class__ = _enabled_class(_states[pipe].original)
        state = _states[pipe]
        paths = {(o.denoiser, o.backend, o.cuda_graph) for o in (state.options, settings)}
        state.options = settings
    if len(paths) > 1:
        state.engine.release()
    return pipe


def disable(pipe: Pipeline) -> Pipeline:
    """Make `pipe` exactly the pipeline it was, and free its graphs, buffers and packed weights."""
    with one_call_with([pipe]):
        if (state := _states.pop(pipe, None)) is not None:
            pipe.__class__ = state.original
    if state is not None:
        state.engine.release()
    return pipe


def find_prior(pipe: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The noise that `pipe(*args, **kwargs)` would start from if enabled, for `latents=` on a plain pipeline.

    It uses the options given to `enable`, or the defaults on a pipeline that is not enabled.
    """
    stock_class(pipe)
    enabled = pipe in _states
    state = _states[pipe] if enabled else _State(type(pipe), Options())
    try:
        with _session(pipe, state) as session:
            try:
                take_over(pipe, state.original, session, args, kwargs, prior_only=True)
            except Found as found:
                prior = found.prior
            pipe.maybe_free_model_hooks()
    finally:
        if not enabled:
            state.engine.release()
    return prior


def report(pipe: Any) -> Report:
    """What the last finished call of `pipe`, or of `find_prior` on it, ran on, and where its time went."""
    if pipe not in _states:
        raise ValueError(f"this {type(pipe).__name__} is not enabled; call freqprior_fast.enable(pipe) first")
    if (last := _states[pipe].report) is None:
        raise ValueError("no call has finished since enable; call the pipeline first")
    return last


def _restore(original: type, options: Options) -> Any:
    """An empty enabled pipeline, for `copy` and `pickle` to fill."""
    pipe: Any = object.__new__(original)
    _states[pipe] = _State(original, options)
    object.__setattr__(pipe, "__class__", _enabled_class(original))
    return pipe


@cache
def _enabled_class(original: Any) -> type:
    """A subclass under the same name and module, so that `save_pretrained` writes what it always did."""

    @wraps(original.__call__)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (state := _states.get(self)) is None:  # disabled since this method was looked up
            return original.__call__(self, *args, **kwargs)
        with _session(self, state) as session:
            return take_over(self, original, session, args, kwargs, prior_only=False)

    @wraps(original.to)
    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original.to(self, *args, **kwargs)
        finally:
            if state := _states.get(self):
                _release_if_moved(self, state)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        replaced = (
            name in ("unet", "transformer", "vae", "controlnet") and getattr(self, name, None) is not value
        )
        original.__setattr__(self, name, value)
        if replaced and (state := _states.get(self)):
            state.engine.release()

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return _restore, (original, _states[self].options), vars(self)

    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)  # `type(pipe)(...)` and `pipe.from_pipe` make plain pipelines

    members = {member.__name__: member for member in (__call__, to, __setattr__, __reduce_ex__, __new__)}
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, (original,), members | names | {"__doc__": original.__doc__})


def _release_if_moved(pipe: Any, state: _State) -> None:
    network = getattr(pipe, family_of(pipe).network)
    weight = next(network.parameters(), None) if isinstance(network, nn.Module) else None
    placement = None if weight is None else (id(network), weight.device, weight.dtype)
    if placement != state.placement:
        state.engine.release()
        state.placement = placement


def _models(pipe: Any) -> Models:
    name = family_of(pipe).network
    network = getattr(pipe, name)
    plain = StockModel(network, time_per_sample=name == "transformer")
    inner = uncompiled(network)
    family = f"{type(inner).__name__} {dict(inner.config)}"
    if reason := why_not_unwrapped(network):
        return Models(plain, reason, family)
    return Models(plain, lambda kernels: FusedModel(inner, kernels=kernels), family)


def _device_and_dtype(pipe: Any) -> tuple[torch.device, torch.dtype]:
    """Where the network computes, and in what. Diffusers walks every module to find these."""
    network = getattr(pipe, family_of(pipe).network)
    weight = next(network.parameters())
    if weight.is_cuda and weight.dtype.itemsize > 1 and not has_hooks(network):
        return weight.device, weight.dtype
    device = torch.device(pipe._execution_device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return device, network.dtype


@contextmanager
def _session(pipe: Any, state: _State) -> Iterator[Session]:
    """Sole use of the pipeline's parts and of its GPU, for one call."""
    shared = [
        uncompiled(part)
        for name, part in list(vars(pipe).items())
        if isinstance(part, nn.Module) or (part is not None and name.startswith(("scheduler", "tokenizer")))
    ]
    with one_call_with([pipe, *shared]):
        device, dtype = _device_and_dtype(pipe)
    with one_call_with([pipe, *shared], device), one_call_on(device):
        _release_if_moved(pipe, state)
        session = Session(state.options, device, dtype, partial(_models, pipe), state.engine)
        try:
            yield session
        except BaseException as error:
            if out_of_memory(error):  # in a callback, say, which cannot be run again
                release_all(device)
            with suppress(Exception):  # a failure here must not hide the first
                pipe.maybe_free_model_hooks()
            raise
        finally:
            session.distrust()  # a traceback that holds the session must not hold its buffers
        state.report = session.report()

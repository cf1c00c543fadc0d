"""The ways to make a video. Each is a context that sets a pipeline up and yields what to call."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers.models.attention_processor import XFormersAttnProcessor

import freqprior_fast as fp
from benchmarks.timing import DEVICE, ON_GPU
from freqprior_fast import reference

Generate = Callable[..., Any]
PROMPT = "a panda cooking in a kitchen"


def video(generate: Generate, prompt: str | list[str] = PROMPT, **settings: Any) -> Any:
    """One whole call as users make it: text in, PIL frames out."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    return generate(prompt, generator=generator, output_type="pil", **settings).frames


def pixels(frames: Any) -> torch.Tensor:
    """Centred on grey, so that a distance is not flattered by the mean."""
    return torch.from_numpy(np.array(frames)) - 127.5


@torch.no_grad()
def _reference(pipe: Any, prompt: str | list[str], **settings: Any) -> Any:
    """Algorithm 1, with the prompt encoded once for all three passes."""
    if getattr(pipe, "free_noise_enabled", False):  # it takes no embeddings
        return reference.generate(pipe, prompt, **settings)
    text, negative = pipe.encode_prompt(prompt, DEVICE, 1, True)
    return reference.generate(pipe, prompt_embeds=text, negative_prompt_embeds=negative, **settings)


@contextmanager
def plain(pipe: Any) -> Iterator[Generate]:
    yield pipe


@contextmanager
def paper(pipe: Any) -> Iterator[Generate]:
    yield partial(_reference, pipe)


@contextmanager
def with_xformers(pipe: Any) -> Iterator[Generate]:
    """On all but the motion modules, whose 65,536 batch-heads at 512² are more than a grid's axis takes."""
    stock = pipe.unet.attn_processors
    switched = {name: XFormersAttnProcessor() for name in stock if "motion_modules" not in name}
    pipe.unet.set_attn_processor(stock | switched)
    try:
        yield partial(_reference, pipe)
    finally:
        pipe.unet.set_attn_processor(stock)


@contextmanager
def compiled(pipe: Any, mode: str) -> Iterator[Generate]:
    """The UNet and the VAE's decoder as whole graphs, channels-last, as diffusers' guide advises."""
    pipe = copy.copy(pipe)
    for part in (pipe.unet, pipe.vae):
        for parameter in part.parameters():
            if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(parameter.ndim):
                parameter.data = parameter.data.contiguous(memory_format=layout)
    unet, decoder = pipe.unet, pipe.vae.decoder
    compile_ = partial(torch.compile, mode=mode, fullgraph=True, dynamic=False)
    pipe.unet, pipe.vae.decoder = compile_(unet), compile_(decoder)
    try:
        yield partial(_reference, pipe)
    finally:
        pipe.vae.decoder = decoder
        for parameter in [*unet.parameters(), *pipe.vae.parameters()]:
            parameter.data = parameter.data.contiguous()
        torch.compiler.reset()


@contextmanager
def free_init(pipe: Any, fast: bool) -> Iterator[Generate]:
    pipe.enable_free_init(num_iters=3, use_fast_sampling=fast)
    try:
        yield pipe
    finally:
        pipe.disable_free_init()


@contextmanager
def ours(pipe: Any, **options: Any) -> Iterator[Generate]:
    """Every path is named, so that a fallback is an error."""
    paths = {"denoiser": "fused", "backend": "cuda" if ON_GPU else "torch", "cuda_graph": ON_GPU}
    try:
        yield fp.enable(pipe, **paths | options)
        report = fp.report(pipe)
        allowed = ("backend '", "the cuda and triton backends") if options.get("backend") == "auto" else ()
        assert all(reason.startswith(allowed) for reason in report.fallbacks), report
    finally:
        fp.disable(pipe)


RIVALS: dict[str, Callable[[Any], Any]] = {
    "reference": paper,
    "ours": ours,
    "reference, torch.compile max-autotune": partial(compiled, mode="max-autotune"),
    "ours, search_steps=6 (approximate)": partial(ours, search_steps=6),
    "plain stock video": plain,
    "ours, iterations=0": partial(ours, iterations=0),
    "reference, xformers": with_xformers,
    "diffusers FreeInit": partial(free_init, fast=False),
    "diffusers FreeInit, fast sampling": partial(free_init, fast=True),
    "reference, torch.compile reduce-overhead": partial(compiled, mode="reduce-overhead"),
}

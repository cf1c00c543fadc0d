"""What nobody tuned: other sizes, dtypes, schedulers and adapters.

Videos here have 4 steps (2 + 2 + 4 calls), and the paper's size is among them for comparison.
"""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from diffusers import AnimateDiffControlNetPipeline, ControlNetModel, EulerDiscreteScheduler

from benchmarks import models, timing
from benchmarks.rivals import PROMPT, RIVALS, pixels, video
from freqprior_fast.accuracy import distance

pytestmark = pytest.mark.gpu
FAMILY = models.ANIMATEDIFF


@contextmanager
def sized(pipe, **settings):
    yield pipe, settings


@contextmanager
def with_euler(pipe):
    pipe = copy.copy(pipe)
    pipe.scheduler = EulerDiscreteScheduler.from_config(pipe.scheduler.config)
    yield pipe, {}


@contextmanager
def with_callback(pipe):
    yield pipe, {"callback_on_step_end": lambda pipe, step, timestep, tensors: tensors}


@contextmanager
def with_lora(pipe):
    state, generator = {}, torch.Generator().manual_seed(0)
    for name, layer in pipe.unet.named_modules():
        if name.endswith(("to_q", "to_k", "to_v", "to_out.0")):
            for factor, size in [("A", (32, layer.in_features)), ("B", (layer.out_features, 32))]:
                state[f"unet.{name}.lora_{factor}.weight"] = 0.02 * torch.randn(size, generator=generator)
    pipe.load_lora_weights(state)
    try:
        yield pipe, {}
    finally:
        pipe.unload_lora_weights()


@contextmanager
def with_controlnet(pipe):
    controlnet = models.build(partial(ControlNetModel, cross_attention_dim=768), timing.DEVICE, pipe.dtype)
    pipe = AnimateDiffControlNetPipeline(**pipe.components, controlnet=controlnet)
    pipe.set_progress_bar_config(disable=True)
    yield pipe, {"conditioning_frames": list(torch.rand(16, 3, 512, 512))}


CASES = {
    "the paper's size": sized,
    "8 frames": partial(sized, num_frames=8),
    "24 frames": partial(sized, num_frames=24),
    "384×672": partial(sized, height=384, width=672),
    "Euler": with_euler,
    "a callback": with_callback,
    "a LoRA": with_lora,
    "ControlNet": with_controlnet,
    "32 frames": partial(sized, num_frames=32),
    "768×768": partial(sized, height=768, width=768),
    "batch 4": partial(sized, prompt=[PROMPT] * 4),
    "bf16": sized,
}
oracles = {}


@pytest.mark.parametrize("rival", ["reference", "ours"])
@pytest.mark.parametrize("case", CASES)
def test_enabled_call(benchmark, pipelines, case, rival):
    dtype = torch.bfloat16 if case == "bf16" else torch.float16
    with CASES[case](pipelines(FAMILY, dtype)) as (pipe, changes):
        settings = FAMILY.settings | changes

        def short(generate):
            return pixels(video(generate, **settings | {"num_inference_steps": 2}))

        if case not in oracles:
            with RIVALS["reference"](pipe) as generate:
                oracles.clear()
                oracles[case] = short(generate)
        timing.start_memory()
        with RIVALS[rival](pipe) as generate:
            extra = {}
            if rival == "ours":
                got, seconds = timing.stopwatch(lambda: short(generate))
                assert distance(got, oracles[case]) < (0.3 if case == "bf16" else 0.05)
                extra = {"new_shape_seconds": round(seconds, 1)}
            run = partial(video, generate, **settings | {"num_inference_steps": 4})
            timing.measure(benchmark, f"sweep {case}", rival, run, 1, **extra)
        benchmark.extra_info.update(timing.peak_memory())

"""What nobody tuned: other sizes, dtypes, schedulers and adapters.

Videos here have 4 steps (2 + 2 + 4 calls), and the paper's size is among them for comparison. A CPU runs
small videos, and so only the cases that do not name a size.
"""

import copy
import inspect
from contextlib import contextmanager
from functools import partial

import diffusers
import pytest
import torch
from diffusers import EulerDiscreteScheduler, MotionAdapter, SparseControlNetModel
from PIL import Image

from benchmarks import models, timing
from benchmarks.rivals import PROMPT, RIVALS, pixels, video
from freqprior_fast.accuracy import distance

FAMILY = models.ANIMATEDIFF
SETTINGS = FAMILY.settings | timing.SMALL
FRAMES, SIZE = SETTINGS["num_frames"], SETTINGS["height"]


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


def as_kind(pipe, kind, **more):
    accepted = inspect.signature(kind).parameters
    pipe = kind(**{name: part for name, part in pipe.components.items() if name in accepted}, **more)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@contextmanager
def with_controlnet(pipe):
    controlnet = models.build(models.controlnet, timing.DEVICE, pipe.dtype)
    pipe = as_kind(pipe, diffusers.AnimateDiffControlNetPipeline, controlnet=controlnet)
    frames = torch.rand(FRAMES, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
    yield pipe, {"conditioning_frames": list(frames)}


@contextmanager
def with_sparsectrl(pipe):
    make = partial(SparseControlNetModel, conditioning_channels=3, use_simplified_condition_embedding=False)
    controlnet = models.build(make, timing.DEVICE, pipe.dtype)
    pipe = as_kind(pipe, diffusers.AnimateDiffSparseControlNetPipeline, controlnet=controlnet)
    yield pipe, {"conditioning_frames": [Image.radial_gradient("L").convert("RGB")]}


@contextmanager
def with_pag(pipe):
    yield as_kind(pipe, diffusers.AnimateDiffPAGPipeline), {}


@contextmanager
def with_ip_adapter(pipe):
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    names = [name for name in pipe.unet.attn_processors if "attn2" in name and "motion" not in name]
    widths = [pipe.unet.get_submodule(name.removesuffix(".processor")).inner_dim for name in names]
    projection = {"proj.weight": 0.03 * draw(4 * 768, 1024), "proj.bias": torch.zeros(4 * 768)}
    state = {
        "image_proj": projection | {"norm.weight": torch.ones(768), "norm.bias": torch.zeros(768)},
        "ip_adapter": {
            f"{2 * index + 1}.to_{role}_ip.weight": 0.02 * draw(width, 768)
            for index, width in enumerate(widths)
            for role in "kv"
        },
    }
    pipe.load_ip_adapter(state, subfolder="", weight_name="", image_encoder_folder=None)
    try:
        yield pipe, {"ip_adapter_image_embeds": [draw(2, 1, 1024).to(timing.DEVICE, pipe.dtype)]}
    finally:
        pipe.unload_ip_adapter()


@contextmanager
def with_freeu(pipe):
    pipe.enable_freeu(s1=0.9, s2=0.2, b1=1.2, b2=1.4)
    try:
        yield pipe, {}
    finally:
        pipe.disable_freeu()


@contextmanager
def with_free_noise(pipe):
    pipe = copy.copy(pipe)
    pipe.unet = copy.deepcopy(pipe.unet)  # turning it off again would leave new layers, in training mode
    pipe.motion_adapter = MotionAdapter(block_out_channels=(32,))  # only its config is read
    pipe.enable_free_noise(context_length=FRAMES, context_stride=FRAMES // 4)
    yield pipe, {"num_frames": 2 * FRAMES}


ANY_SIZE = {
    "Euler": with_euler,
    "a callback": with_callback,
    "a LoRA": with_lora,
    "ControlNet": with_controlnet,
    "SparseCtrl": with_sparsectrl,
    "IP-Adapter": with_ip_adapter,
    "FreeU": with_freeu,
    "PAG": with_pag,
    "FreeNoise, twice the frames": with_free_noise,
}
CASES = (
    {
        "the paper's size": sized,
        "8 frames": partial(sized, num_frames=8),
        "24 frames": partial(sized, num_frames=24),
        "384×672": partial(sized, height=384, width=672),
        **ANY_SIZE,
        "32 frames": partial(sized, num_frames=32),
        "768×768": partial(sized, height=768, width=768),
        "batch 4": partial(sized, prompt=[PROMPT] * 4),
        "bf16": sized,
    }
    if timing.ON_GPU
    else {"as it is": sized, **ANY_SIZE}
)
oracles = {}


@pytest.mark.parametrize("rival", ["reference", "ours"])
@pytest.mark.parametrize("case", CASES)
def test_enabled_call(benchmark, pipelines, case, rival):
    dtype = torch.bfloat16 if case == "bf16" else timing.DTYPE
    with CASES[case](pipelines(FAMILY, dtype)) as (pipe, changes):
        settings = SETTINGS | changes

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
                assert distance(got, oracles[case]) < (0.3 if case == "bf16" else timing.TOLERANCE)
                extra = {"new_shape_seconds": round(seconds, 1)}
            run = partial(video, generate, **settings | {"num_inference_steps": 4})
            timing.measure(benchmark, f"sweep {case}", rival, run, 1, **extra)
        benchmark.extra_info.update(timing.peak_memory())

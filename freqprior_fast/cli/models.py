"""From `--model` to a pipeline. What a model is, and its defaults, are known before weights are read."""

from __future__ import annotations

import hashlib
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from freqprior_fast.errors import UnsupportedError

if TYPE_CHECKING:
    import torch

SCHEDULERS = {
    "ddim": "DDIMScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler-ancestral": "EulerAncestralDiscreteScheduler",
    "heun": "HeunDiscreteScheduler",
    "dpm": "DPMSolverMultistepScheduler",
    "unipc": "UniPCMultistepScheduler",
    "deis": "DEISMultistepScheduler",
    "pndm": "PNDMScheduler",
    "lcm": "LCMScheduler",
}
PAPER_DDIM = {"timestep_spacing": "leading", "steps_offset": 1, "clip_sample": False}
# The motion modules were trained on these betas. With Stable Diffusion's own, the videos are blurred.
MOTION_BETAS = {"beta_schedule": "linear", "beta_start": 0.00085, "beta_end": 0.012}
MOTION_DDIM = {**PAPER_DDIM, **MOTION_BETAS, "set_alpha_to_one": True}
MOTION_ADAPTER = "guoyww/animatediff-motion-adapter-v1-5-2"

# A size of None is the model's own.
_CLIP = {"num_frames": 16, "height": None, "width": None}
_ANIMATEDIFF = {**_CLIP, "num_inference_steps": 25, "guidance_scale": 7.5}
_MODELSCOPE = {**_CLIP, "num_inference_steps": 50, "guidance_scale": 9.0}


@dataclass(frozen=True)
class Source:
    """Where a model is, and how it is run unless the user says otherwise."""

    location: str
    pipeline: str  # diffusers' class
    sampling: Mapping[str, Any]
    ddim: Mapping[str, Any] | None = None  # None keeps the scheduler that was saved with the model
    motion_adapter: str | None = None
    variant: str | None = None


# By the class named in model_index.json. A video pipeline is taken as saved; an image model gets motion.
FAMILIES = {
    "StableDiffusionPipeline": Source("", "AnimateDiffPipeline", _ANIMATEDIFF, MOTION_DDIM, MOTION_ADAPTER),
    "AnimateDiffPipeline": Source("", "AnimateDiffPipeline", _ANIMATEDIFF),
    "AnimateDiffSDXLPipeline": Source("", "AnimateDiffSDXLPipeline", _ANIMATEDIFF),
    "TextToVideoSDPipeline": Source("", "TextToVideoSDPipeline", _MODELSCOPE),
}
# The paper's Section 4.1 and Appendix D.
PRESETS = {
    "animatediff": replace(
        FAMILIES["StableDiffusionPipeline"],
        location="SG161222/Realistic_Vision_V2.0",
        sampling={**_ANIMATEDIFF, "height": 512, "width": 512},
    ),
    "modelscope": replace(
        FAMILIES["TextToVideoSDPipeline"],
        location="damo-vilab/text-to-video-ms-1.7b",
        sampling={**_MODELSCOPE, "height": 256, "width": 256},
        ddim=PAPER_DDIM,
    ),
}


@contextmanager
def _fetching(location: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # It warns of the arguments that diffusers passes.
            warnings.filterwarnings("ignore", module="huggingface_hub.utils._validators")
            yield
    # The hub's client, safetensors and torch each have their own errors for a missing or broken file.
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0].rstrip(".")
        raise OSError(
            f"cannot load {location!r}: {cause}.\n"
            "Check the name and the connection, or try --model demo, which needs no download."
        ) from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Around steps whose warnings do not apply: torchvision at import, and float32 layers in a cast."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _absolute(location: str) -> str:
    return str(Path(location).resolve()) if Path(location).is_dir() else location


def _pipeline_class(location: str) -> str:
    with _fetching(location):
        if Path(location).is_dir():
            index = Path(location, "model_index.json")
        elif Path(location).is_absolute() or location.startswith(".") or Path(location).exists():
            raise OSError("it is not a folder")
        else:
            from huggingface_hub import hf_hub_download

            index = Path(hf_hub_download(location, "model_index.json"))
        return json.loads(index.read_bytes())["_class_name"]


def find(model: str, motion_adapter: str | None, variant: str | None) -> Source:
    if model == "demo":
        from freqprior_fast.demo import SETTINGS

        source = Source("demo", "AnimateDiffPipeline", SETTINGS)
    elif model in PRESETS:
        source = PRESETS[model]
        _pipeline_class(source.location)  # one small file shows that it can be had, before the slow imports
    elif (name := _pipeline_class(model)) in FAMILIES:
        source = replace(FAMILIES[name], location=_absolute(model))
    else:
        raise UnsupportedError(f"{model} is a {name}; pass a model saved as one of {', '.join(FAMILIES)}")
    if motion_adapter is not None:
        if source.motion_adapter is None:
            raise ValueError(f"{model} is a video model already; drop --motion-adapter")
        source = replace(source, motion_adapter=_absolute(motion_adapter))
    return replace(source, variant=variant)


def pick_device(requested: str | None, local_rank: int) -> torch.device:
    """The user's device, or the best one. Under torchrun, each worker takes the next GPU."""
    import torch

    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if best == "cuda" else []
    name = requested or best
    if name not in (choices := dict.fromkeys(["cpu", best, *gpus])):
        raise ValueError(f"--device is {name!r}; this machine has {', '.join(choices)}")
    return torch.device(gpus[local_rank % len(gpus)] if name == "cuda" else name)


def load(source: Source, dtype: torch.dtype, scheduler: str | None) -> Any:
    """The pipeline, on the CPU."""
    import diffusers

    if source.location == "demo":
        from freqprior_fast import demo

        with _quietly():
            pipe = demo.load().to(dtype=dtype)
    else:
        pipe = _load_checkpoint(source, dtype)
    if source.ddim is not None:
        pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config, **source.ddim)
    if scheduler is not None and type(pipe.scheduler).__name__ != SCHEDULERS[scheduler]:
        # DDIM clips by default, which ruins latents, and most other configs have no word on that.
        clipping = {"clip_sample": False} if scheduler == "ddim" else {}
        kind = getattr(diffusers, SCHEDULERS[scheduler])
        pipe.scheduler = kind.from_config(pipe.scheduler.config, **clipping)
    return pipe


def _load_checkpoint(source: Source, dtype: torch.dtype) -> Any:
    import diffusers
    from diffusers.models.modeling_utils import no_init_weights

    with _quietly():
        kind = getattr(diffusers, source.pipeline)
    weights = {"dtype": dtype, "variant": source.variant}
    if source.motion_adapter is None:
        with _fetching(source.location):
            pipe = kind.from_pretrained(source.location, **weights)
        if "motion_adapter" in pipe.components:
            pipe.motion_adapter = None  # the UNet has its own copy, so this one need not go to the GPU
        return pipe

    with _fetching(source.motion_adapter):
        adapter = diffusers.MotionAdapter.from_pretrained(source.motion_adapter, dtype=dtype)
    with _fetching(source.location):
        base = diffusers.UNet2DConditionModel.from_pretrained(source.location, subfolder="unet", **weights)
    try:
        with _quietly(), no_init_weights():  # or it draws a billion random weights, only to overwrite them
            unet = diffusers.UNetMotionModel.from_unet2d(base, adapter).eval()
    except (ValueError, RuntimeError) as error:
        raise UnsupportedError(
            f"{source.motion_adapter} does not fit {source.location}; pass a --motion-adapter made for it"
        ) from error
    with _fetching(source.location):
        return kind.from_pretrained(source.location, unet=unet, motion_adapter=None, **weights)


def fingerprint(pipe: Any) -> str:
    """A digest of the scheduler and a sample of every weight: a checkpoint can change and keep its name."""
    import torch

    config = {key: value for key, value in pipe.scheduler.config.items() if not key.startswith("_")}
    digest = hashlib.sha256(json.dumps([type(pipe.scheduler).__name__, config], sort_keys=True).encode())
    for _, part in sorted(pipe.components.items()):
        if isinstance(part, torch.nn.Module):
            for weight in part.parameters():
                digest.update(
                    weight.detach().flatten()[:: weight.numel() // 64 + 1].float().numpy().tobytes()
                )
    return digest.hexdigest()[:16]

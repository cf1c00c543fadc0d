"""Puts back what a stock call changes for a while, and leaves changed if it does not run to its end."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def lora_scales_restored(pipe: Any) -> Iterator[None]:
    """`encode_prompt` multiplies the text encoders' LoRA scales, and divides them again at its end."""
    encoders = [getattr(pipe, name, None) for name in ("text_encoder", "text_encoder_2")]
    scales = [
        (module.scaling, dict(module.scaling))
        for encoder in encoders
        if hasattr(encoder, "peft_config")
        for module in encoder.modules()  # type: ignore[union-attr]
        if isinstance(getattr(module, "scaling", None), dict)
    ]
    try:
        yield
    except BaseException:
        for scaling, saved in scales:
            scaling.update(saved)
        raise


@contextmanager
def restored_if_cut_short(pipe: Any) -> Iterator[None]:
    """PAG swaps attention processors for the length of a call, and SDXL upcasts its VAE to decode."""
    processors = pipe.unet.attn_processors if hasattr(pipe, "pag_applied_layers") else None
    upcasts = hasattr(pipe, "upcast_vae") and pipe.vae.dtype == torch.float16
    try:
        yield
    except BaseException:
        if processors is not None:
            pipe.unet.set_attn_processor(processors)
        if upcasts and pipe.vae.dtype != torch.float16:
            pipe.vae.to(dtype=torch.float16)
        raise

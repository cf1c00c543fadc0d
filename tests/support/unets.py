"""Miniature UNets of several architectures, and one way to call them stock and fused."""

from functools import partial

import torch
from diffusers import UNet3DConditionModel, UNetMotionModel

from freqprior_fast.denoisers.fused import FusedModel
from tests.support import DEVICE, perturb

TEXT = 16
_motion = partial(
    UNetMotionModel,
    down_block_types=("CrossAttnDownBlockMotion", "DownBlockMotion"),
    up_block_types=("UpBlockMotion", "CrossAttnUpBlockMotion"),
    block_out_channels=(16, 32),
    layers_per_block=1,
    norm_num_groups=4,
    cross_attention_dim=TEXT,
    num_attention_heads=2,
    motion_num_attention_heads=2,
)
_scope = partial(
    UNet3DConditionModel,
    down_block_types=("CrossAttnDownBlock3D", "DownBlock3D"),
    up_block_types=("UpBlock3D", "CrossAttnUpBlock3D"),
    block_out_channels=(16, 32),
    layers_per_block=1,
    norm_num_groups=4,
    cross_attention_dim=TEXT,
    attention_head_dim=8,
)
ARCHITECTURES = {
    "animatediff": _motion,
    "heads of 40, 80 and 160": partial(
        _motion,
        down_block_types=("CrossAttnDownBlockMotion",) * 2 + ("DownBlockMotion",),
        up_block_types=("UpBlockMotion",) + ("CrossAttnUpBlockMotion",) * 2,
        block_out_channels=(40, 80, 160),
        num_attention_heads=1,
        motion_num_attention_heads=1,
    ),
    "odd widths, no middle motion": partial(
        _motion,
        block_out_channels=(18, 30),
        norm_num_groups=3,
        layers_per_block=2,
        use_motion_mid_block=False,
    ),
    "sdxl": partial(
        _motion,
        down_block_types=("DownBlockMotion", "CrossAttnDownBlockMotion"),
        up_block_types=("CrossAttnUpBlockMotion", "UpBlockMotion"),
        transformer_layers_per_block=(1, 2),
        temporal_transformer_layers_per_block=2,
        use_linear_projection=True,
        mid_block_layers=2,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + TEXT,
    ),
    "modelscope": _scope,
    "heads of 64": partial(_scope, block_out_channels=(64, 64), norm_num_groups=32, attention_head_dim=64),
}


def make_unet(name, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    return torch.nn.Module.to(perturb(ARCHITECTURES[name](**changes)).requires_grad_(False), DEVICE, dtype)


def make_inputs(unet, shape=(1, 4, 3, 4, 4), copies=2, tokens=5):
    """Latents and arguments. AnimateDiff's prompts differ from frame to frame."""
    generator = torch.Generator().manual_seed(1)

    def draw(*size):
        return torch.randn(size, generator=generator).to(unet.device, unet.dtype)

    videos = shape[0] * copies
    prompts = videos * (shape[2] if isinstance(unet, UNetMotionModel) else 1)
    arguments = {"encoder_hidden_states": draw(prompts, tokens, TEXT)}
    if hasattr(unet, "add_embedding"):
        arguments["added_cond_kwargs"] = {"text_embeds": draw(videos, TEXT), "time_ids": draw(videos, 6)}
    return draw(*shape), arguments


TIMESTEP = torch.tensor(601, device=DEVICE)


@torch.no_grad()
def run_stock(unet, latents, arguments, copies=2):
    return unet(torch.cat([latents] * copies), TIMESTEP, **arguments).sample


def bind(model, latents, arguments, copies=2):
    key = model.refresh(arguments, latents.shape, copies)
    return key, model.bind(arguments, latents.shape, copies)


def call(denoiser, latents):
    denoiser.load()
    return denoiser(latents, denoiser.embed(TIMESTEP[None])[0])


def run_fused(unet, latents, arguments, copies=2, kernels=False):
    return call(bind(FusedModel(unet, kernels=kernels), latents, arguments, copies)[1], latents)

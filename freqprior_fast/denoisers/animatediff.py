"""diffusers' `UNetMotionModel`: resnet, spatial transformer, motion module."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.unets import unet_motion_model as motion
from diffusers.models.unets.unet_2d_blocks import CrossAttnDownBlock2D, DownBlock2D, UNetMidBlock2DCrossAttn

from freqprior_fast.denoisers.convolutions import Resnet
from freqprior_fast.denoisers.layers import Block, Borrowed
from freqprior_fast.denoisers.reader import Reader
from freqprior_fast.denoisers.transformers import Transformer
from freqprior_fast.denoisers.unet import Blocks, Embedding, UNet


def _transformers(reader: Reader, block: Any, index: int) -> Blocks:
    return tuple(
        Transformer.read(reader, block._modules[name][index], over_frames)
        for name, over_frames in [("attentions", False), ("motion_modules", True)]
        if name in block._modules
    )


def read_stages(reader: Reader, block: Any) -> Iterator[tuple[Resnet, Blocks]]:
    reader.take(
        block,
        motion.CrossAttnDownBlockMotion,
        motion.DownBlockMotion,
        motion.CrossAttnUpBlockMotion,
        motion.UpBlockMotion,
        CrossAttnDownBlock2D,  # these two are a ControlNet's
        DownBlock2D,
    )
    for index, resnet in enumerate(block.resnets):
        yield Resnet.read(reader, resnet), _transformers(reader, block, index)


def read_middle(reader: Reader, block: Any) -> Blocks:
    reader.take(block, motion.UNetMidBlockCrossAttnMotion, UNetMidBlock2DCrossAttn)
    middle: list[Block] = [Resnet.read(reader, block.resnets[0])]
    for index, resnet in enumerate(block.resnets[1:]):
        middle += [*_transformers(reader, block, index), Resnet.read(reader, resnet)]
    return tuple(middle)


def read_animatediff(reader: Reader, module: Any) -> UNet:
    config = reader.take(module, motion.UNetMotionModel).config
    middle, pooled, images = read_middle(reader, module.mid_block), None, None
    if config.addition_embed_type == "text_time":
        pooled = Embedding.read(reader, module.add_time_proj, module.add_embedding)
    if module.encoder_hid_proj is not None and config.encoder_hid_dim_type == "ip_image_proj":
        images = Borrowed.read(reader, module.encoder_hid_proj)
    return UNet.read(
        reader,
        module,
        read_stages,
        stem=(),
        middle=middle,
        pooled=pooled,
        images=images,
        prompt_per_frame=True,
    )

"""diffusers' `UNetMotionModel`: resnet, spatial transformer, motion module."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.unets import unet_motion_model as motion
from diffusers.models.unets.unet_2d_blocks import UNetMidBlock2DCrossAttn

from freqprior_fast.denoisers.convolutions import Resnet
from freqprior_fast.denoisers.layers import Block
from freqprior_fast.denoisers.reader import Reader
from freqprior_fast.denoisers.transformers import Transformer
from freqprior_fast.denoisers.unet import Blocks, Embedding, UNet


def _transformers(reader: Reader, block: Any, index: int) -> Blocks:
    return tuple(
        Transformer.read(reader, block._modules[name][index], over_frames)
        for name, over_frames in [("attentions", False), ("motion_modules", True)]
        if name in block._modules
    )


def _stages(reader: Reader, block: Any) -> Iterator[tuple[Resnet, Blocks]]:
    reader.take(
        block,
        motion.CrossAttnDownBlockMotion,
        motion.DownBlockMotion,
        motion.CrossAttnUpBlockMotion,
        motion.UpBlockMotion,
    )
    for index, resnet in enumerate(block.resnets):
        yield Resnet.read(reader, resnet), _transformers(reader, block, index)


def read_animatediff(reader: Reader, module: Any) -> UNet:
    reader.take(module, motion.UNetMotionModel)
    block = reader.take(module.mid_block, motion.UNetMidBlockCrossAttnMotion, UNetMidBlock2DCrossAttn)
    middle: list[Block] = [Resnet.read(reader, block.resnets[0])]
    for index, resnet in enumerate(block.resnets[1:]):
        middle += [*_transformers(reader, block, index), Resnet.read(reader, resnet)]
    pooled = None
    if module.config.addition_embed_type == "text_time":
        pooled = Embedding.read(reader, module.add_time_proj, module.add_embedding)
    return UNet.read(
        reader, module, _stages, stem=(), middle=tuple(middle), pooled=pooled, prompt_per_frame=True
    )

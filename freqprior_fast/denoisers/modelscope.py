"""diffusers' `UNet3DConditionModel`: resnet, temporal convolutions, spatial and temporal transformer."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.unets import unet_3d_blocks as blocks
from diffusers.models.unets.unet_3d_condition import UNet3DConditionModel

from freqprior_fast.denoisers.convolutions import Resnet, TemporalConvs
from freqprior_fast.denoisers.layers import Block
from freqprior_fast.denoisers.reader import Reader
from freqprior_fast.denoisers.transformers import Transformer
from freqprior_fast.denoisers.unet import Blocks, UNet


def _transformers(reader: Reader, block: Any, index: int) -> Blocks:
    if "attentions" not in block._modules:
        return ()
    return (
        Transformer.read(reader, block.attentions[index], over_frames=False),
        Transformer.read(reader, block.temp_attentions[index], over_frames=True),
    )


def _stages(reader: Reader, block: Any) -> Iterator[tuple[Resnet, Blocks]]:
    reader.take(
        block, blocks.CrossAttnDownBlock3D, blocks.DownBlock3D, blocks.CrossAttnUpBlock3D, blocks.UpBlock3D
    )
    for index, (resnet, convs) in enumerate(zip(block.resnets, block.temp_convs, strict=False)):
        yield (
            Resnet.read(reader, resnet),
            (TemporalConvs.read(reader, convs), *_transformers(reader, block, index)),
        )


def read_modelscope(reader: Reader, module: Any) -> UNet:
    reader.take(module, UNet3DConditionModel)
    block = reader.take(module.mid_block, blocks.UNetMidBlock3DCrossAttn)
    middle: list[Block] = []
    for index, (resnet, convs) in enumerate(zip(block.resnets, block.temp_convs, strict=False)):
        middle += _transformers(reader, block, index - 1) if index else ()
        middle += [Resnet.read(reader, resnet), TemporalConvs.read(reader, convs)]
    stem = (Transformer.read(reader, module.transformer_in, over_frames=True),)
    return UNet.read(reader, module, _stages, stem=stem, middle=tuple(middle), prompt_per_frame=False)

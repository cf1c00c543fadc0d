"""The U that AnimateDiff and ModelScope share: its blocks in order, and the skips between them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, Self

import torch.nn.functional as F
from diffusers.models.embeddings import TimestepEmbedding, Timesteps, get_timestep_embedding
from torch import Tensor, nn

from freqprior_fast.denoisers.convolutions import Resnet, Upsample, read_downsample
from freqprior_fast.denoisers.freeu import FreeU
from freqprior_fast.denoisers.layers import Block, Borrowed, GroupNorm, Linear, NarrowConv, Pass
from freqprior_fast.denoisers.reader import Reader

Blocks = tuple[Block, ...]
Stages = Callable[[Reader, Any], Iterator[tuple[Resnet, Blocks]]]
"""Reads one of diffusers' down or up blocks: each resnet, with the blocks that follow it."""


@dataclass(frozen=True, eq=False)
class Embedding:
    """Sinusoids and a two-layer perceptron. It runs once a schedule, in plain torch."""

    channels: int
    first: Linear
    second: Linear

    @classmethod
    def read(cls, reader: Reader, sinusoids: Any, perceptron: Any) -> Self:
        reader.take(sinusoids, Timesteps, flip_sin_to_cos=True, downscale_freq_shift=0, scale=1)
        reader.take(reader.take(perceptron, TimestepEmbedding).act, nn.SiLU)
        layers = (Linear.read(reader, layer) for layer in (perceptron.linear_1, perceptron.linear_2))
        return cls(sinusoids.num_channels, *layers)

    def sinusoids(self, values: Tensor) -> Tensor:
        waves = get_timestep_embedding(values, self.channels, flip_sin_to_cos=True, downscale_freq_shift=0)
        return waves.to(self.first.weight.dtype)

    def __call__(self, features: Tensor) -> Tensor:
        hidden = F.silu(F.linear(features, self.first.weight, self.first.bias))
        return F.linear(hidden, self.second.weight, self.second.bias)


@dataclass(frozen=True, eq=False)
class UpStage:
    freeu: FreeU | None
    resnet: Resnet
    blocks: Blocks
    upsample: Upsample | None


def run_blocks(blocks: Blocks, x: Tensor, run: Pass) -> Tensor:
    for block in blocks:
        x = block(x, run)
    return x


def read_down(reader: Reader, module: Any, stages: Stages, stem: Blocks) -> tuple[Blocks, ...]:
    """The way down from `conv_in`, in groups of blocks that each leave a skip."""
    down: list[Blocks] = [(NarrowConv.read(reader, module.conv_in), *stem)]
    for block in module.down_blocks:
        down += [(resnet, *blocks) for resnet, blocks in stages(reader, block)]
        if block.downsamplers is not None:
            down.append(tuple(map(partial(read_downsample, reader), block.downsamplers)))
    return tuple(down)


@dataclass(frozen=True, eq=False)
class UNet:
    time: Embedding
    pooled: Embedding | None  # SDXL's pooled prompt and image size
    images: Borrowed | None  # turns IP-Adapter's image embeddings into tokens
    down: tuple[Blocks, ...]  # each leaves a skip
    middle: Blocks
    up: tuple[UpStage, ...]  # each takes a skip
    head: Blocks
    prompt_per_frame: bool

    @classmethod
    def read(
        cls,
        reader: Reader,
        module: Any,
        stages: Stages,
        *,
        stem: Blocks,
        middle: Blocks,
        pooled: Embedding | None = None,
        images: Borrowed | None = None,
        prompt_per_frame: bool,
    ) -> Self:
        down, up = read_down(reader, module, stages, stem), []
        for block in module.up_blocks:
            *early, last = stages(reader, block)
            freeu = FreeU.read(reader, block)
            upsample = Upsample.read(reader, block.upsamplers[0]) if block.upsamplers else None
            up += [*(UpStage(freeu, *stage, None) for stage in early), UpStage(freeu, *last, upsample)]
        if len(up) != len(down) or up[-1].upsample or not all(stage.resnet.shortcut for stage in up):
            reader.refuse(module, "has unusual skip connections")
        head = (
            GroupNorm.read(reader, module.conv_norm_out, module.conv_act),
            NarrowConv.read(reader, module.conv_out),
        )
        time = Embedding.read(reader, module.time_proj, module.time_embedding)
        reader.finish(module)
        return cls(time, pooled, images, down, middle, tuple(up), head, prompt_per_frame)

    def blocks(self) -> Iterator[Block]:
        for blocks in (*self.down, self.middle, *((stage.resnet, *stage.blocks) for stage in self.up)):
            yield from blocks

    def __call__(
        self, latents: Tensor, run: Pass, skip_offsets: Sequence[Tensor] | None, middle_offset: Tensor | None
    ) -> Tensor:
        """(B, C, F, H, W) in and out. The offsets are ControlNet's residuals, (B·F, C, H, W)."""

        def offset(x: Tensor, by: Tensor | None) -> Tensor:
            x = run.widen(x)
            return x if by is None else (x + by.permute(0, 2, 3, 1).unflatten(0, x.shape[:2])).contiguous()

        x, skips = latents.permute(0, 2, 3, 4, 1), []
        for blocks, by in zip_longest(self.down, skip_offsets or ()):
            x = run_blocks(blocks, x, run)
            skips.append(offset(x, by))
        x = offset(run_blocks(self.middle, x, run), middle_offset)
        for stage in self.up:
            x, skip = stage.freeu(x, skips.pop()) if stage.freeu else (x, skips.pop())
            x = run_blocks(stage.blocks, stage.resnet(x, run, skip), run)
            del skip
            if stage.upsample:
                x = stage.upsample(x, run, skips[-1].shape[2:4])
        return run_blocks(self.head, x, run).permute(0, 4, 1, 2, 3)

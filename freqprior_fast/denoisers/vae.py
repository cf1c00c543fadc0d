"""`AutoencoderKL`'s decoder on the fused blocks. It costs as much as a denoiser call."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from diffusers import AutoencoderKL
from diffusers.models.autoencoders.vae import Decoder
from diffusers.models.unets.unet_2d_blocks import UNetMidBlock2D, UpDecoderBlock2D
from torch import Tensor, nn

from freqprior_fast.denoisers.attention import Attention
from freqprior_fast.denoisers.convolutions import Resnet, Upsample
from freqprior_fast.denoisers.layers import Block, GroupNorm, Linear, NarrowConv, Pass
from freqprior_fast.denoisers.packing import Packing, plain_mode
from freqprior_fast.denoisers.reader import Reader
from freqprior_fast.denoisers.unet import Blocks, run_blocks
from freqprior_fast.ops.table import KERNELS, TORCH
from freqprior_fast.ops.tuning import FirstRuns

# Latent pixels decoded at a time: four frames of 512², which fill an H100 in a quarter of the memory.
_CHUNK = 4 * 64 * 64


@dataclass(frozen=True, eq=False)
class _SelfAttention:
    norm: GroupNorm
    attention: Attention

    @classmethod
    def read(cls, reader: Reader, module: Any) -> Self:
        attention = Attention.read(reader, module, "pixels", residual=True)
        return cls(GroupNorm.read(reader, module.group_norm), attention)

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        return self.attention(self.norm(x, run), run, residual=x)


def _read(reader: Reader, vae: Any) -> Blocks:
    reader.take(vae, AutoencoderKL, use_tiling=False)
    decoder = reader.take(vae.decoder, Decoder)
    blocks: list[Block] = [] if vae.post_quant_conv is None else [Linear.read(reader, vae.post_quant_conv)]
    middle = reader.take(decoder.mid_block, UNetMidBlock2D)
    blocks += [NarrowConv.read(reader, decoder.conv_in), Resnet.read(reader, middle.resnets[0])]
    for attention, resnet in zip(middle.attentions, middle.resnets[1:], strict=False):
        blocks += [] if attention is None else [_SelfAttention.read(reader, attention)]
        blocks.append(Resnet.read(reader, resnet))
    for block in decoder.up_blocks:
        blocks += [Resnet.read(reader, resnet) for resnet in reader.take(block, UpDecoderBlock2D).resnets]
        blocks += [Upsample.read(reader, upsampler) for upsampler in block.upsamplers or ()]
    blocks += [
        GroupNorm.read(reader, decoder.conv_norm_out, decoder.conv_act),
        NarrowConv.read(reader, decoder.conv_out),
    ]
    reader.finish(decoder)
    return tuple(blocks)


class FusedDecoder:
    """`vae.decode(z).sample`, up to rounding. `refresh` rereads the weights, or says why it cannot."""

    def __init__(self, vae: nn.Module, *, kernels: bool) -> None:
        self.ops = KERNELS if kernels else TORCH
        self.packing = Packing(vae, _read, kernels)
        self._first_runs = FirstRuns(kernels)

    def refresh(self) -> None:
        self.packing.refresh()

    def __call__(self, z: Tensor) -> Tensor:
        """(N, C, h, w) → (N, 3, H, W), channels-last in memory."""
        blocks, vae = self.packing.network, self.packing.module
        assert blocks is not None, "decoding follows refresh"
        frames = 1 if vae.use_slicing else max(1, _CHUNK // (z.shape[2] * z.shape[3]))
        with plain_mode(z.device):
            chunks = z.to(vae.dtype).permute(0, 2, 3, 1).contiguous().split(frames)
            decode = partial(run_blocks, blocks, run=Pass(self.ops, batch=1))
            images = [self._first_runs(chunk[None], decode)[0] for chunk in chunks]
            return torch.cat(images).permute(0, 3, 1, 2)

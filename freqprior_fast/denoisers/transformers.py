"""The transformers over pixels and over frames. Both work on the video as it lies, (B, F, H, W, C)."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, Self

import torch
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock, FeedForward, FreeNoiseTransformerBlock
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.transformers.transformer_temporal import TransformerTemporalModel
from diffusers.models.unets.unet_motion_model import AnimateDiffTransformer3D
from torch import Tensor

from freqprior_fast.denoisers.attention import Attention, Keys
from freqprior_fast.denoisers.freenoise import Windows
from freqprior_fast.denoisers.layers import Block, GroupNorm, LayerNorm, Linear, Pass, add_biases, read_matrix
from freqprior_fast.denoisers.reader import Reader
from freqprior_fast.errors import UnsupportedError

# On a CPU, a wider fold takes longer at each reading than it saves in a whole video.
_WIDEST_CPU_FOLD = 320


def _attend(attentions: Iterable[tuple[LayerNorm, Attention]], run: Pass, h: Tensor) -> Tensor:
    for norm, attention in attentions:
        h = attention(norm(h, run), run, residual=h)
    return h


@dataclass(frozen=True, eq=False)
class Layer:
    """One or two attentions and a GEGLU, up to the last linear layer, which is the transformer's to run."""

    attentions: tuple[tuple[LayerNorm, Attention], ...]
    windows: Windows | None
    norm: LayerNorm
    gate: Linear

    @classmethod
    def read(cls, reader: Reader, module: Any, over_frames: bool) -> Self:
        kinds = (BasicTransformerBlock, *[FreeNoiseTransformerBlock] * over_frames)
        reader.take(module, *kinds, norm_type="layer_norm", only_cross_attention=False)
        if module.pos_embed is not None and not over_frames:
            reader.refuse(module, "has positions for its pixels")
        geglu, dropout, _, *late = reader.take(module.ff, FeedForward).net
        for each in (dropout, *late):
            reader.dropout(each)
        weight, bias = read_matrix(reader, reader.take(geglu, GEGLU).proj)
        parts: list[tuple[Any, Any, Keys]] = [
            (module.norm1, module.attn1, "frames" if over_frames else "pixels")
        ]
        if module.attn2 is not None:
            parts.append((module.norm2, module.attn2, "frames" if over_frames else "text"))
        return cls(
            tuple(
                (LayerNorm.read(reader, norm, module.pos_embed), Attention.read(reader, attention, keys))
                for norm, attention, keys in parts
            ),
            Windows.read(reader, module) if type(module) is FreeNoiseTransformerBlock else None,
            LayerNorm.read(reader, module.norm3),
            Linear.pack(reader, weight, add_biases(reader, weight, bias)),
        )

    def __call__(self, h: Tensor, run: Pass) -> Tensor:
        """The GEGLU's output and the residual stream, side by side along the channels."""
        if any(attention.pag_parts for _, attention in self.attentions):
            h = run.widen(h)
        *early, (norm, last) = self.attentions
        if not self.windows:
            h = _attend(early, run, h)
        if last.keys == "text":
            h = run.widen(h)
        hidden = len(self.gate.weight) // 2
        joined = h.new_empty((*h.shape[:-1], hidden + h.shape[-1]))
        if self.windows:
            h = self.windows.average(partial(_attend, self.attentions, run), h, out=joined[..., hidden:])
        else:
            h = last(norm(h, run), run, residual=h, out=joined[..., hidden:])
        run.ops.geglu(self.norm(h, run), self.gate.weight, self.gate.bias, joined[..., :hidden])
        return joined

    def check_frames(self, frames: int) -> None:
        seen, norm = len(self.windows) if self.windows else frames, self.attentions[0][0]
        if frames < seen:
            raise UnsupportedError(f"FreeNoise's window of {seen} frames is longer than the video")
        if norm.positional and seen > len(norm.bias):
            raise UnsupportedError(
                f"the motion module has {len(norm.bias)} positions, too few for {seen} frames"
            )


def _fold(reader: Reader, output: Any, proj_out: Any) -> Linear:
    """A layer's output matrix W, and proj_out's P, as one: P·(W·g + h) = [P·W, P]·[g, h]."""
    (inner, inner_bias), (outer, bias) = read_matrix(reader, output), read_matrix(reader, proj_out)
    # A half-precision product sums in float32 too, and runs on tensor cores. A LoRA's layer is float32.
    dtype = torch.promote_types(inner.dtype, outer.dtype)
    weight = reader.pack_joined([outer.to(dtype) @ inner.to(dtype), outer], 1)
    carried = None if inner_bias is None else outer.to(reader.exact) @ inner_bias.to(reader.exact)
    return Linear(weight, reader.pack(add_biases(reader, weight, bias, carried)))


@dataclass(frozen=True, eq=False)
class Transformer:
    """`outputs` are the layers' last linear layers, but for one that is folded into `leave`."""

    norm: GroupNorm
    enter: Linear
    layers: tuple[Layer, ...]
    outputs: tuple[Linear, ...]
    leave: Linear

    @classmethod
    def read(cls, reader: Reader, module: Any, over_frames: bool) -> Self:
        if over_frames:
            reader.take(module, AnimateDiffTransformer3D, TransformerTemporalModel)
        else:
            reader.take(module, Transformer2DModel, is_input_continuous=True)
        blocks = list(module.transformer_blocks)
        if not blocks:
            reader.refuse(module, "has no layers")
        layers = tuple(Layer.read(reader, block, over_frames) for block in blocks)
        outputs = [block.ff.net[2] for block in blocks]
        if reader.device.type == "cpu" and len(layers[-1].norm.weight) > _WIDEST_CPU_FOLD:
            leave = Linear.read(reader, module.proj_out)
        else:
            leave = _fold(reader, outputs.pop(), module.proj_out)
        return cls(
            GroupNorm.read(reader, module.norm, across_frames=over_frames),
            Linear.read(reader, module.proj_in),
            layers,
            tuple(Linear.read(reader, output) for output in outputs),
            leave,
        )

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        h = self.enter(self.norm(x, run), run)
        for layer, output in zip_longest(self.layers, self.outputs):
            width, h = h.shape[-1], layer(h, run)
            if output:
                h = output(h[..., :-width], run, residual=h[..., -width:])
        return self.leave(h, run, residual=x if len(x) == len(h) else run.widen(x))


def _layers(blocks: Iterable[Block]) -> list[Layer]:
    return [layer for block in blocks if isinstance(block, Transformer) for layer in block.layers]


def attentions_of(blocks: Iterable[Block]) -> list[Attention]:
    return [attention for layer in _layers(blocks) for _, attention in layer.attentions]


def check_frames(blocks: Iterable[Block], frames: int) -> None:
    for layer in _layers(blocks):
        layer.check_frames(frames)

"""The transformers over pixels and over frames. Both work on the video as it lies, (B, F, H, W, C)."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from diffusers.models import attention_processor as processors
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.transformers.transformer_temporal import TransformerTemporalModel
from diffusers.models.unets.unet_motion_model import AnimateDiffTransformer3D
from torch import Tensor

from freqprior_fast.denoisers.layers import GroupNorm, LayerNorm, Linear, Pass, add_biases, read_matrix
from freqprior_fast.denoisers.reader import Reader
from freqprior_fast.ops.frame_attention import by_head

Keys = Literal["pixels", "frames", "text"]

# They differ in how they compute plain attention, not in what.
_PROCESSORS = (
    processors.AttnProcessor2_0,
    processors.AttnProcessor,
    processors.XFormersAttnProcessor,
    processors.SlicedAttnProcessor,
)


@dataclass(frozen=True, eq=False)
class Attention:
    """`project` gives q, k and v at once, or q alone where `text` gives k and v once a prompt."""

    project: Linear
    text: Linear | None
    out: Linear
    heads: int
    keys: Keys
    by_head: Tensor | None

    @classmethod
    def read(cls, reader: Reader, module: Any, keys: Keys, residual: bool = False) -> Self:
        reader.take(module, processors.Attention, residual_connection=residual, rescale_output_factor=1)
        if type(module.processor) not in _PROCESSORS:
            reader.refuse(module, f"has the processor {type(module.processor).__name__}")
        reader.check_code(module, module.processor)
        if module.scale != (module.inner_dim // module.heads) ** -0.5:
            reader.refuse(module, f"has scale={module.scale}")
        reader.dropout(module.to_out[1])
        if keys == "text":
            project, text = Linear.read(reader, module.to_q), Linear.read(reader, module.to_k, module.to_v)
        else:
            project, text = Linear.read(reader, module.to_q, module.to_k, module.to_v), None
        reordered = by_head(project.weight, module.heads) if keys == "frames" else None
        out = Linear.read(reader, module.to_out[0])
        return cls(
            project, text, out, module.heads, keys, None if reordered is None else reader.pack(reordered)
        )

    def __call__(self, x: Tensor, run: Pass, residual: Tensor, out: Tensor | None = None) -> Tensor:
        if self.keys == "frames":
            mixed = run.ops.frame_attention(
                x, self.project.weight, self.project.bias, self.heads, self.by_head
            )
        elif self.keys == "text":
            text = run.text[self]  # (B or B·F, tokens, 2·C)
            k, v = text[:, None].unflatten(-1, (2, self.heads, -1)).unbind(-3)
            mixed = run.ops.attention(self.project(x, run).view(len(text), 1, -1, *k.shape[-2:]), k, v)
        else:
            qkv = self.project(x, run).flatten(2, 3).unflatten(-1, (3, self.heads, -1))
            mixed = run.ops.attention(*qkv.unbind(-3))
        return self.out(mixed.view(*x.shape[:-1], -1), run, residual, out)


@dataclass(frozen=True, eq=False)
class Layer:
    """Two attentions and a GEGLU, up to the last linear layer, which is the transformer's to run."""

    norms: tuple[LayerNorm, LayerNorm, LayerNorm]
    first: Attention
    second: Attention
    gate: Linear

    @classmethod
    def read(cls, reader: Reader, module: Any, over_frames: bool) -> Self:
        reader.take(module, BasicTransformerBlock, norm_type="layer_norm", only_cross_attention=False)
        if module.pos_embed is not None and not over_frames:
            reader.refuse(module, "has positions for its pixels")
        geglu, dropout, _, *late = reader.take(module.ff, FeedForward).net
        for each in (dropout, *late):
            reader.dropout(each)
        weight, bias = read_matrix(reader, reader.take(geglu, GEGLU).proj)
        norm1, norm2 = (
            LayerNorm.read(reader, norm, module.pos_embed) for norm in (module.norm1, module.norm2)
        )
        return cls(
            (norm1, norm2, LayerNorm.read(reader, module.norm3)),
            Attention.read(reader, module.attn1, "frames" if over_frames else "pixels"),
            Attention.read(reader, module.attn2, "frames" if over_frames else "text"),
            Linear.pack(reader, weight, add_biases(reader, weight, bias)),
        )

    def __call__(self, h: Tensor, run: Pass) -> Tensor:
        """The GEGLU's output and the residual stream, side by side along the channels."""
        h = self.first(self.norms[0](h, run), run, residual=h)
        if self.second.keys == "text":
            h = run.widen(h)
        hidden = len(self.gate.weight) // 2
        joined = h.new_empty((*h.shape[:-1], hidden + h.shape[-1]))
        h = self.second(self.norms[1](h, run), run, residual=h, out=joined[..., hidden:])
        run.ops.geglu(self.norms[2](h, run), self.gate.weight, self.gate.bias, joined[..., :hidden])
        return joined


@dataclass(frozen=True, eq=False)
class Transformer:
    """The last layer's output matrix W is folded into proj_out's P: P·(W·g + h) = [P·W, P]·[g, h]."""

    norm: GroupNorm
    enter: Linear
    layers: tuple[Layer, ...]
    between: tuple[Linear, ...]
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
        inner, inner_bias = read_matrix(reader, blocks[-1].ff.net[2])
        outer, bias = read_matrix(reader, module.proj_out)
        outer = outer.to(reader.exact)
        weight = torch.cat([outer @ inner.to(reader.exact), outer], 1)
        carried = None if inner_bias is None else outer @ inner_bias.to(reader.exact)
        return cls(
            GroupNorm.read(reader, module.norm, across_frames=over_frames),
            Linear.read(reader, module.proj_in),
            layers,
            tuple(Linear.read(reader, block.ff.net[2]) for block in blocks[:-1]),
            Linear.pack(reader, weight, add_biases(reader, weight, bias, carried)),
        )

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        h = self.enter(self.norm(x, run), run)
        for layer, linear in zip(self.layers, self.between, strict=False):
            gated, h = layer(h, run).tensor_split([-h.shape[-1]], -1)
            h = linear(gated, run, residual=h)
        joined = self.layers[-1](h, run)
        return self.leave(joined, run, residual=x if len(x) == len(joined) else run.widen(x))

"""The transformers over pixels and over frames. Both work on the video as it lies, (B, F, H, W, C)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import Any, Literal, Self

import torch
from diffusers.models import attention_processor as processors
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.transformers.transformer_temporal import TransformerTemporalModel
from diffusers.models.unets.unet_motion_model import AnimateDiffTransformer3D
from torch import Tensor

from freqprior_fast.denoisers.layers import Block, GroupNorm, LayerNorm, Linear, Pass, add_biases, read_matrix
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
_IP_PROCESSORS = (
    processors.IPAdapterAttnProcessor2_0,
    processors.IPAdapterAttnProcessor,
    processors.IPAdapterXFormersAttnProcessor,
)
# Perturbed-attention guidance: in the last of this many parts of the batch, each token attends to itself.
_PAG_PARTS = {processors.PAGIdentitySelfAttnProcessor2_0: 2, processors.PAGCFGIdentitySelfAttnProcessor2_0: 3}


def _read_images(reader: Reader, processor: Any) -> Iterator[Linear]:
    """Each IP-Adapter's keys and values. Its scale goes into the values, so a new one needs no new graph."""
    reader.take(processor, *_IP_PROCESSORS)
    for scale, *layers in zip(processor.scale, processor.to_k_ip, processor.to_v_ip, strict=False):
        (keys, key_bias), (values, value_bias) = (read_matrix(reader, layer) for layer in layers)
        if not isinstance(scale, Real) or key_bias is not None or value_bias is not None:
            reader.refuse(processor, "has a bias, or a scale for each image")
        yield Linear.pack(reader, torch.cat([keys, float(scale) * values.to(reader.exact)]), None)


@dataclass(frozen=True, eq=False)
class Attention:
    """`project` gives q, k and v at once, or q alone where `prompts` give k and v once a prompt."""

    project: Linear
    prompts: tuple[Linear, ...]  # for the text, and for each IP-Adapter's image
    out: Linear
    heads: int
    keys: Keys
    by_head: Tensor | None
    pag_parts: int | None

    @classmethod
    def read(cls, reader: Reader, module: Any, keys: Keys, residual: bool = False) -> Self:
        reader.take(module, processors.Attention, residual_connection=residual, rescale_output_factor=1)
        kind = type(module.processor)
        if kind not in (
            *_PROCESSORS,
            *(_IP_PROCESSORS if keys == "text" else () if residual else _PAG_PARTS),
        ):
            reader.refuse(module, f"has the processor {kind.__name__}")
        reader.check_code(module, module.processor)
        if module.scale != (module.inner_dim // module.heads) ** -0.5:
            reader.refuse(module, f"has scale={module.scale}")
        reader.dropout(module.to_out[1])
        prompts: tuple[Linear, ...] = ()
        if keys == "text":
            project = Linear.read(reader, module.to_q)
            images = _read_images(reader, module.processor) if kind in _IP_PROCESSORS else ()
            prompts = (Linear.read(reader, module.to_k, module.to_v), *images)
        else:
            project = Linear.read(reader, module.to_q, module.to_k, module.to_v)
        reordered = by_head(project.weight, module.heads) if keys == "frames" else None
        reordered = None if reordered is None else reader.pack(reordered)
        out = Linear.read(reader, module.to_out[0])
        return cls(project, prompts, out, module.heads, keys, reordered, _PAG_PARTS.get(kind))

    @property
    def splits_batch(self) -> bool:
        """Whether equal parts of the batch come out different."""
        return self.keys == "text" or self.pag_parts is not None

    def __call__(self, x: Tensor, run: Pass, residual: Tensor, out: Tensor | None = None) -> Tensor:
        if self.pag_parts is None:
            return self.out(self._mix(x, run), run, residual, out)
        usual, perturbed = x.tensor_split([len(x) - len(x) // self.pag_parts])
        values = self.project(perturbed, run).chunk(3, -1)[2]
        return self.out(torch.cat([self._mix(usual, run), values]), run, residual, out)

    def _mix(self, x: Tensor, run: Pass) -> Tensor:
        if self.keys == "frames":
            return run.ops.frame_attention(
                x, self.project.weight, self.project.bias, self.heads, self.by_head
            )
        projected = self.project(x, run)
        if self.keys == "pixels":
            qkv = projected.flatten(2, 3).unflatten(-1, (3, self.heads, -1))
            return run.ops.attention(*qkv.unbind(-3)).view(*x.shape[:-1], -1)

        def attend(prompt: Tensor) -> Tensor:  # (B or B·F, tokens, 2·C)
            k, v = prompt[:, None].unflatten(-1, (2, self.heads, -1)).unbind(-3)
            return run.ops.attention(projected.view(len(prompt), 1, -1, *k.shape[-2:]), k, v).view_as(
                projected
            )

        return reduce(Tensor.add_, map(attend, run.prompts[self]))


@dataclass(frozen=True, eq=False)
class Layer:
    """One or two attentions and a GEGLU, up to the last linear layer, which is the transformer's to run."""

    attentions: tuple[tuple[LayerNorm, Attention], ...]
    norm: LayerNorm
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
            LayerNorm.read(reader, module.norm3),
            Linear.pack(reader, weight, add_biases(reader, weight, bias)),
        )

    def __call__(self, h: Tensor, run: Pass) -> Tensor:
        """The GEGLU's output and the residual stream, side by side along the channels."""
        hidden = len(self.gate.weight) // 2
        for norm, attention in self.attentions:
            if attention.splits_batch:
                h = run.widen(h)
            if attention is self.attentions[-1][1]:
                joined = h.new_empty((*h.shape[:-1], hidden + h.shape[-1]))
                h = attention(norm(h, run), run, residual=h, out=joined[..., hidden:])
            else:
                h = attention(norm(h, run), run, residual=h)
        run.ops.geglu(self.norm(h, run), self.gate.weight, self.gate.bias, joined[..., :hidden])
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


def sublayers(blocks: Iterable[Block]) -> list[tuple[LayerNorm, Attention]]:
    """Every attention in `blocks`, with the norm before it."""
    layers = [layer for block in blocks if isinstance(block, Transformer) for layer in block.layers]
    return [pair for layer in layers for pair in layer.attentions]

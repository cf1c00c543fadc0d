"""Attention with its projections: over pixels, over frames, or to the text and IP-Adapter's images."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import Any, Literal, Self

import torch
from diffusers.models import attention_processor as processors
from torch import Tensor

from freqprior_fast.denoisers.layers import Linear, Pass, read_matrix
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
        yield Linear(reader.pack_joined([keys, float(scale) * values.to(reader.exact)], 0), None)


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

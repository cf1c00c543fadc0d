"""The ops that the fused networks are written in, as torch definitions and as tuned kernels."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from freqprior_fast.ops.attention import attention, fast_attention
from freqprior_fast.ops.conv import conv, fast_conv
from freqprior_fast.ops.frame_attention import fast_frame_attention, frame_attention
from freqprior_fast.ops.geglu import fast_geglu, geglu
from freqprior_fast.ops.group_norm import fast_group_norm, group_norm
from freqprior_fast.ops.layer_norm import fast_layer_norm, layer_norm
from freqprior_fast.ops.linear import fast_linear, linear
from freqprior_fast.ops.upsample import fast_upsample, upsample


@dataclass(frozen=True)
class Ops:
    group_norm: Callable[..., Tensor]
    layer_norm: Callable[..., Tensor]
    geglu: Callable[..., Tensor]
    attention: Callable[..., Tensor]
    linear: Callable[..., Tensor]
    conv: Callable[..., Tensor]
    upsample: Callable[..., Tensor]
    frame_attention: Callable[..., Tensor]


TORCH = Ops(group_norm, layer_norm, geglu, attention, linear, conv, upsample, frame_attention)
KERNELS = Ops(
    fast_group_norm,
    fast_layer_norm,
    fast_geglu,
    fast_attention,
    fast_linear,
    fast_conv,
    fast_upsample,
    fast_frame_attention,
)

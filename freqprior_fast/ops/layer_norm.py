"""LayerNorm on videos (B, F, H, W, C). `bias` is (1, C), or (F, C) with the position embedding added."""

import torch.nn.functional as F
from torch import Tensor

from freqprior_fast.ops.linear import rows


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    if len(bias) == 1:
        return F.layer_norm(x, weight.shape, weight, bias[0], eps)
    return F.layer_norm(x, weight.shape, weight, None, eps).add_(bias[:, None, None])


def fast_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    from freqprior_fast.kernels.layer_norm import layer_norm as kernel

    return kernel(rows(x), weight, bias, pixels=x.shape[2] * x.shape[3], eps=eps).view(x.shape)

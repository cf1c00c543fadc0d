"""The convolutional blocks that AnimateDiff, ModelScope and the VAE share."""

from dataclasses import dataclass
from typing import Any, Self

import torch.nn.functional as F
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D, TemporalConvLayer
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from freqprior_fast.denoisers.layers import Conv, GroupNorm, Linear, Pass, add_biases, read_matrix, read_taps
from freqprior_fast.denoisers.reader import Reader
from freqprior_fast.ops.upsample import phase_weights


@dataclass(frozen=True, eq=False)
class Resnet:
    """conv1's bias joins the time embedding in norm2, and conv2's joins the shortcut's where there is one."""

    norm1: GroupNorm
    conv1: Conv
    time: Linear | Tensor  # the projection of the time embedding; in the VAE, conv1's bias alone
    norm2: GroupNorm
    conv2: Conv
    shortcut: Linear | None

    @classmethod
    def read(cls, reader: Reader, module: Any) -> Self:
        reader.take(module, ResnetBlock2D, up=False, down=False, skip_time_act=False, output_scale_factor=1)
        if module.time_embedding_norm == "scale_shift":
            reader.refuse(module, "scales by the time embedding")
        reader.dropout(module.dropout)
        norm1, norm2 = (
            GroupNorm.read(reader, norm, module.nonlinearity) for norm in (module.norm1, module.norm2)
        )
        (weight1, bias1), (weight2, bias2) = read_taps(reader, module.conv1), read_taps(reader, module.conv2)
        time: Linear | Tensor
        if module.time_emb_proj is None:
            time = reader.pack(bias1)[None]
        else:
            weight, bias = read_matrix(reader, module.time_emb_proj)
            time = Linear.pack(reader, weight, add_biases(reader, weight, bias, bias1))
        shortcut = None
        if module.conv_shortcut is not None:
            weight, bias = read_matrix(reader, module.conv_shortcut)
            shortcut = Linear.pack(reader, weight, add_biases(reader, weight, bias, bias2))
        conv2 = Conv(reader.pack(weight2), None if shortcut else reader.pack(bias2))
        return cls(norm1, Conv(reader.pack(weight1)), time, norm2, conv2, shortcut)

    def __call__(self, x: Tensor, run: Pass, skip: Tensor | None = None) -> Tensor:
        """The block's output for cat(x, skip), which is never built."""
        shift = self.time if isinstance(self.time, Tensor) else run.time[self]
        h = self.norm2(self.conv1(self.norm1(x, run, skip=skip), run), run, shift)
        if self.shortcut is None:
            return self.conv2(h, run, residual=x)
        h = self.conv2(h, run)
        weight, own = self.shortcut.weight, x.shape[-1]
        if skip is not None:
            h = run.ops.linear(skip, weight[:, own:], None, h)
        return run.ops.linear(x, weight[:, :own], self.shortcut.bias, h)


@dataclass(frozen=True, eq=False)
class TemporalConvs:
    """ModelScope's four (3, 1, 1) convolutions, each run as a 3×1 convolution of the image (F, H·W)."""

    norms: tuple[GroupNorm, ...]
    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...]

    @classmethod
    def read(cls, reader: Reader, module: Any) -> Self:
        reader.take(module, TemporalConvLayer)
        norms, weights, biases = [], [], []
        for stage in (module.conv1, module.conv2, module.conv3, module.conv4):
            norm, activation, *dropouts, conv = reader.take(stage, nn.Sequential)
            for dropout in dropouts:
                reader.dropout(dropout)
            weight, bias = reader.affine(conv, nn.Conv3d, kernel_size=(3, 1, 1), padding=(1, 0, 0))
            norms.append(GroupNorm.read(reader, norm, activation, across_frames=True))
            weights.append(reader.pack(weight[..., 0].permute(0, 2, 3, 1)))
            biases.append(reader.pack(add_biases(reader, weight, bias)))
        return cls(tuple(norms), tuple(weights), tuple(biases))

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        h, shift = x, None
        for norm, weight, bias in zip(self.norms, self.weights, self.biases, strict=True):
            epilogue = (bias, x.flatten(2, 3)) if norm is self.norms[-1] else (None, None)
            h = run.ops.conv(norm(h, run, shift).flatten(2, 3), weight, *epilogue).unflatten(2, x.shape[2:4])
            shift = bias[None]
        return h


def read_downsample(reader: Reader, module: Any) -> Conv:
    return Conv.read(reader, reader.take(module, Downsample2D, use_conv=True, padding=1).conv, stride=2)


@dataclass(frozen=True, eq=False)
class Upsample:
    conv: Conv
    phases: Tensor

    @classmethod
    def read(cls, reader: Reader, module: Any) -> Self:
        reader.take(
            module, Upsample2D, use_conv=True, use_conv_transpose=False, interpolate=True, name="conv"
        )
        weight, bias = read_taps(reader, module.conv)
        phases = reader.pack(phase_weights(weight.to(reader.exact).contiguous()))
        return cls(Conv(reader.pack(weight), reader.pack(bias)), phases)

    def __call__(self, x: Tensor, run: Pass, size: tuple[int, ...] | None = None) -> Tensor:
        frames = x.flatten(0, 1)
        if size in (None, (2 * x.shape[2], 2 * x.shape[3])):
            return run.ops.upsample(frames, self.phases, self.conv.bias).unflatten(0, x.shape[:2])
        # An odd size is not an exact doubling.
        frames = F.interpolate(frames.permute(0, 3, 1, 2), size, mode="nearest").permute(0, 2, 3, 1)
        return self.conv(frames.contiguous().unflatten(0, x.shape[:2]), run)

"""ControlNet and SparseCtrl on the fused blocks. Each is half a UNet, with a tap at each skip."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from diffusers import ControlNetModel, MultiControlNetModel, SparseControlNetModel
from torch import Tensor, nn

from freqprior_fast.denoisers.animatediff import read_middle, read_stages
from freqprior_fast.denoisers.conditioning import Conditioning
from freqprior_fast.denoisers.layers import Borrowed, Conv, Linear, Pass
from freqprior_fast.denoisers.packing import Packing, plain_mode
from freqprior_fast.denoisers.reader import Reader
from freqprior_fast.denoisers.transformers import attentions_of, check_frames
from freqprior_fast.denoisers.unet import Blocks, Embedding, read_down, run_blocks
from freqprior_fast.errors import UnsupportedError
from freqprior_fast.ops.table import KERNELS, TORCH, Ops
from freqprior_fast.ops.tuning import FirstRuns


@dataclass(frozen=True, eq=False)
class _Net:
    time: Embedding
    hint: Borrowed  # embeds the conditioning frames
    stages: tuple[Blocks, ...]  # the way down, and the middle
    taps: tuple[Linear, ...]
    sparse: bool
    takes_mask: bool
    flipped: bool
    pooled: bool

    @classmethod
    def read(cls, reader: Reader, module: Any) -> Self:
        config = reader.take(module, ControlNetModel, SparseControlNetModel).config
        stages = (*read_down(reader, module, read_stages, stem=()), read_middle(reader, module.mid_block))
        taps = (*module.controlnet_down_blocks, module.controlnet_mid_block)
        if len(taps) != len(stages) or config.controlnet_conditioning_channel_order not in ("rgb", "bgr"):
            reader.refuse(module, "has unusual outputs or an unknown channel order")
        if any(len(each.prompts) > 1 or each.pag_parts for each in attentions_of(sum(stages, ()))):
            reader.refuse(module, "has IP-Adapter's or PAG's processors")
        sparse = type(module) is SparseControlNetModel
        return cls(
            Embedding.read(reader, module.time_proj, module.time_embedding),
            Borrowed.read(reader, module.controlnet_cond_embedding),
            stages,
            tuple(Linear.read(reader, tap) for tap in taps),
            sparse,
            takes_mask=sparse and module.concat_conditioning_mask,
            flipped=config.controlnet_conditioning_channel_order == "bgr",
            pooled=config.global_pool_conditions,
        )

    def embed(self, frames: Tensor, mask: Tensor | None, copies: int) -> Tensor:
        """The hint, (B, F, H, W, C), from SparseCtrl's (B, C, F, H, W) or one of `copies` equal parts."""
        frames = frames.flip(1) if self.flipped else frames
        if self.takes_mask:
            assert mask is not None
            frames = torch.cat([frames, mask], 1)
        videos = frames.transpose(1, 2) if self.sparse else frames.chunk(copies)[0][None]
        hint = self.hint.module(videos.flatten(0, 1).to(self.time.first.weight.dtype))
        return hint.permute(0, 2, 3, 1).contiguous().unflatten(0, videos.shape[:2])

    def __call__(self, latents: Tensor, hint: Tensor, run: Pass) -> list[Tensor]:
        x = latents
        residuals: list[Tensor] = []
        for blocks, tap in zip(self.stages, self.taps, strict=True):
            x = run_blocks(blocks, x, run)
            if not residuals:
                x += hint
            residual = tap(x, run)
            residuals.append(run.widen(residual.mean((2, 3), keepdim=True) if self.pooled else residual))
        return residuals

    def silence(self, latents: Tensor, batch: int) -> list[Tensor]:
        """Zeros in the shapes of a call's results."""
        size, residuals = [1, 1] if self.pooled else latents.shape[2:4], []
        for blocks, tap in zip(self.stages, self.taps, strict=True):
            if isinstance(blocks[0], Conv):
                size = [-(-n // blocks[0].stride) for n in size]
            residuals.append(latents.new_zeros(batch, latents.shape[1], *size, len(tap.weight)))
        return residuals


def _read(reader: Reader, module: Any) -> tuple[_Net, ...]:
    reader.take(module, ControlNetModel, SparseControlNetModel, MultiControlNetModel)
    nets = tuple(_Net.read(reader, net) for net in getattr(module, "nets", [module]))
    reader.finish(module)
    return nets


class Control:
    """The nets, bound to a prompt and to their conditioning frames, whose embedding no step repeats."""

    def __init__(
        self,
        nets: tuple[_Net, ...],
        ops: Ops,
        first_runs: FirstRuns,
        text: Tensor,
        hints: list[Tensor],
        copies: int,
    ) -> None:
        self._nets, self._ops, self._first_runs = nets, ops, first_runs
        self._hints, self._copies = hints, copies
        self._conditionings = [Conditioning(sum(net.stages, ())) for net in nets]
        for conditioning in self._conditionings:
            conditioning.load([text])

    def __call__(
        self, sample: Tensor, timestep: Tensor, scales: Sequence[float], guess_mode: bool
    ) -> list[Tensor]:
        """The residuals of the skips and then the middle, summed over the nets, as (B·F, C, H, W) views."""
        hint = self._hints[0]
        with plain_mode(hint.device):
            if self._nets[0].sparse:  # it ignores the latents, so one video serves all that share a hint
                latents, batch = torch.zeros_like(sample[: len(hint)].movedim(1, -1)), len(sample)
            else:
                latents, batch = sample.chunk(self._copies)[0].permute(0, 2, 3, 1)[None], self._copies
            latents, total = latents.to(hint.dtype), None
            for index, scale in enumerate(scales):
                if scale:  # it is 0 outside a net's window of steps
                    residuals = self._run(index, latents, batch, timestep, scale, guess_mode)
                    total = residuals if total is None else list(map(torch.add, total, residuals))
            total = total or self._nets[0].silence(latents, batch)
            return [residual.flatten(0, 1).permute(0, 3, 1, 2) for residual in total]

    def _run(
        self, index: int, latents: Tensor, batch: int, timestep: Tensor, scale: float, guess_mode: bool
    ) -> list[Tensor]:
        net, conditioning = self._nets[index], self._conditionings[index]
        embedding = net.time(net.time.sinusoids(timestep.to(latents.device).reshape(1)))
        run = conditioning.start(self._ops, batch, conditioning.shifts(embedding))
        residuals = self._first_runs(latents, partial(net, hint=self._hints[index], run=run))
        for depth, residual in enumerate(reversed(residuals)):
            fading = 10 ** (-depth / (len(residuals) - 1)) if guess_mode and not net.pooled else 1
            if scale * fading != 1:
                residual.mul_(scale * fading)
        return residuals


class FusedControlNet:
    """A `ControlNetModel`, several of them, or a `SparseControlNetModel`. The module itself is only read."""

    def __init__(self, module: nn.Module, *, kernels: bool) -> None:
        self.ops = KERNELS if kernels else TORCH
        self.packing = Packing(module, _read, kernels)
        self._first_runs = FirstRuns(kernels)

    def bind(self, text: Tensor, frames: Sequence[Tensor], mask: Tensor | None, copies: int) -> Control:
        """Reread the weights, or say why not. The batch of a ControlNet is `copies` equal parts."""
        nets = self.packing.refresh()
        if len(frames) != len(nets):
            raise UnsupportedError(f"{len(nets)} ControlNets were given {len(frames)} sets of frames")
        like = nets[0].time.first.weight
        with plain_mode(like.device):
            hints = [net.embed(each, mask, copies) for net, each in zip(nets, frames, strict=True)]
            for net, hint in zip(nets, hints, strict=True):
                check_frames(sum(net.stages, ()), hint.shape[1])
            return Control(nets, self.ops, self._first_runs, text.to(like).contiguous(), hints, copies)

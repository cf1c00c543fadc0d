"""Gaussian draws, by diffusers' convention for generators."""

from collections.abc import Sequence

import torch
from torch import Tensor

Generators = torch.Generator | Sequence[torch.Generator] | None


def randn(shape: Sequence[int], generator: Generators, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Standard normal noise on `device`. A CPU generator draws on the CPU; a list has one for each sample."""
    if generator is None:
        return torch.randn(shape, device=device, dtype=dtype)
    if isinstance(generator, torch.Generator):
        source = generator.device.type
        if source == device.type:
            return torch.randn(shape, generator=generator, device=device, dtype=dtype)
        if source != "cpu":
            raise ValueError(f"a {source} generator cannot draw for {device}; pass a CPU generator")
        return torch.randn(shape, generator=generator, device="cpu", dtype=dtype).to(device)
    if not isinstance(generator, list | tuple):
        raise ValueError(f"generator is {generator!r}; pass a torch.Generator or a list of them")
    if len(generator) == 1:
        return randn(shape, generator[0], device, dtype)
    if len(generator) != shape[0]:
        raise ValueError(
            f"got {len(generator)} generators for a batch of {shape[0]}; pass one for each sample"
        )
    return torch.cat([randn((1, *shape[1:]), each, device, dtype) for each in generator])

"""Prove, then use: a fast path is compared once with the plain one, and the verdict is remembered."""

import sys
import threading
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from freqprior_fast.accuracy import distance
from freqprior_fast.memory import out_of_memory
from freqprior_fast.ops.ddim_step import ddim_step

NETWORK_TOLERANCE = {torch.float16: 3e-2, torch.bfloat16: 2e-1, torch.float32: 1e-2, torch.float64: 1e-8}
"""Between two runs of a whole network. Both round; in float32, cuDNN uses TF32 unless told otherwise."""

verdicts: dict[Hashable, str | None] = {}
"""For each case tried in this process: why it failed, or None."""

_stance = threading.Lock()  # torch keeps one for the process, so two threads must not restore each other's


def without_compiling(oracle: Callable[[], Tensor]) -> Tensor:
    """`oracle()`, eagerly. Compiling a user's network for one comparison would take minutes a shape."""
    if "torch._dynamo" not in sys.modules:
        return oracle()
    with _stance, torch.compiler.set_stance("force_eager"):
        return oracle()


def disprove(
    case: Hashable,
    oracle: Callable[[], Tensor],
    candidate: Callable[[], Tensor],
    tolerance: Callable[[torch.dtype], float],
) -> str | None:
    """Why `candidate` cannot be used, or None. An error in `oracle` is the user's, and so is raised."""
    want = oracle()
    try:
        error = distance(candidate(), want)
    except Exception as failure:
        if out_of_memory(failure):
            raise  # it says nothing of the path, so it must not be remembered
        verdicts[case] = f"it failed its first run ({type(failure).__name__}: {failure})"
        return verdicts[case]
    if not want.isfinite().all():  # no verdict can be had from these inputs; the next ones are tried
        return None
    wrong = error > tolerance(want.dtype)
    verdicts[case] = f"its first result is {error:.1e} away from the plain path's" if wrong else None
    return verdicts[case]


def warn(path: str, reason: str) -> None:
    warnings.warn(f"freqprior-fast is falling back from {path}: {reason}", RuntimeWarning, stacklevel=1)


def trial_update(like: Tensor, copies: int, kernels: bool) -> Tensor:
    """One `ddim_step` with every term in play, on a fixed pattern with the shape and dtype of `like`."""
    batch, channels, *size = like.shape

    def pattern(shape: tuple[int, ...], rate: float) -> Tensor:
        positions = torch.arange(torch.Size(shape).numel(), device=like.device) % 8191
        return torch.sin(positions.float() * rate).view(shape)

    latents, noise, history = (pattern(like.shape, rate) for rate in (1.0, 2.3, 3.7))
    latents = latents.to(like.dtype)
    output = pattern((copies * batch, *size, channels), 5.1).to(like.dtype).movedim(-1, 1)
    table = torch.linspace(0.2, 1.9, 18, device=like.device, dtype=torch.float32).view(2, 9)
    ddim_step(latents, output, noise, history, table, table.new_ones(1, dtype=torch.int64), kernels=kernels)
    return latents

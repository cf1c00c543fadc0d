"""All that a refinement can do ahead of time: the gains, the choice of backend and its proof, cached."""

import warnings
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from freqprior_fast.accuracy import distance
from freqprior_fast.config import Backend, LowPass, check_low_pass
from freqprior_fast.errors import UnsupportedError
from freqprior_fast.memory import out_of_memory
from freqprior_fast.ops.backend import FASTEST_FIRST, BackendName, choose_backend, passed_over, refusal
from freqprior_fast.ops.refine import Refiner, TorchRefiner, TritonRefiner
from freqprior_fast.ops.refine_cuda import CudaRefiner
from freqprior_fast.prior.masks import low_pass_mask, spectral_gains

CACHE_SIZE = 16
REFINERS: dict[BackendName, type[Refiner]] = {"cuda": CudaRefiner, "triton": TritonRefiner}


@dataclass(frozen=True, eq=False)
class Plan:
    """A refiner that has been proved, its backend, and why each faster one was passed over."""

    run: Refiner
    backend: BackendName
    reasons: tuple[str, ...]
    draw_shape: tuple[int, ...]


class _MaskValues:
    """A user's mask as a cache key. It is compared by value, since an edit in place may leave no trace."""

    def __init__(self, mask: Tensor) -> None:
        if not isinstance(mask, Tensor):
            check_low_pass(mask)
        if mask.is_cuda and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError("a mask on the GPU cannot be read during capture; pass mask.cpu()")
        self.mask = mask.detach().clone()

    def __hash__(self) -> int:
        return hash((self.mask.shape, self.mask.dtype, self.mask.device))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _MaskValues) and hash(self) == hash(other) and self.mask.equal(other.mask)


# A CUDA graph holds the addresses of a plan's tables, and does not say when it dies.
_captured: set[Plan] = set()


def plan_for(method: str, z: Tensor, low_pass: LowPass | Tensor, backend: Backend) -> Plan:
    """The plan for latents like `z`."""
    key = low_pass if isinstance(low_pass, LowPass) else _MaskValues(low_pass)
    plan = _build(method, z.shape, z.dtype, z.device, key, backend)
    if z.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured.add(plan)
    return plan


def clear() -> None:
    """Free every plan that no graph has captured."""
    _build.cache_clear()


@lru_cache(CACHE_SIZE)
@torch.inference_mode(False)  # the tables outlive the caller's mode
def _build(
    method: str,
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    low_pass: LowPass | _MaskValues,
    backend: Backend,
) -> Plan:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError("a refinement cannot be planned during capture; run the same call once before")
    choice = choose_backend(backend, device, dtype)
    mask = low_pass_mask(low_pass if isinstance(low_pass, LowPass) else low_pass.mask, shape)
    problem = (spectral_gains(method, mask), shape, dtype, device)
    draw_shape = tuple(shape) if method == "freeinit" else (shape[0], 4, *shape[1:])
    plain, reasons = TorchRefiner(*problem), choice.reasons
    for name in FASTEST_FIRST[FASTEST_FIRST.index(choice.name) : -1]:
        try:
            refiner = REFINERS[name](*problem)
            _prove(refiner, plain, shape, dtype, device)
            return Plan(refiner, name, reasons, draw_shape)
        except Exception as error:
            if out_of_memory(error):
                raise  # it says nothing of the backend, so it must not be remembered
            if backend != "auto":
                raise refusal(name, str(error)) from error
            reasons += (passed_over(name, f"the refinement failed its first check ({error})"),)
            warnings.warn(f"{reasons[-1]}; using the next backend", RuntimeWarning, stacklevel=1)
    return Plan(plain, "torch", reasons, draw_shape)


def _prove(
    refiner: Refiner, plain: Refiner, shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> None:
    """Compare one result with the torch path's. The inputs are chirps: broadband, with no random draw."""
    index = torch.arange(shape.numel(), device=device).view(shape) % 8191
    z, epsilon, *draws = (
        index * (index + 1) * rate % 8191 / 4096 - 1 for rate in (1, 10, 100, 1000, 333, 77)
    )
    inputs = (z.to(dtype), epsilon.to(dtype), tuple(draws), (0.7, 0.4, 0.6))
    error = distance(refiner(*inputs), plain(*inputs))
    if error > max(1e-5, torch.finfo(dtype).eps):
        raise ArithmeticError(f"it differs from the torch path by {error:.1e}")

"""The one measure of error, for run-time proofs, tests and benchmarks."""

import torch
from torch import Tensor


def distance(got: Tensor, want: Tensor) -> float:
    """‖got − want‖₂ / ‖want‖₂, in float64. A NaN gives infinity, so that it passes no tolerance."""
    if got.shape != want.shape:
        raise ValueError(f"cannot compare shape {tuple(got.shape)} with {tuple(want.shape)}")
    device = want.device if want.is_cuda else torch.device("cpu")  # MPS has no float64
    got, want = got.detach().to(device).double(), want.detach().to(device).double()
    error = torch.linalg.vector_norm(got - want)
    if error == 0:
        return 0.0
    return (error / torch.linalg.vector_norm(want)).nan_to_num(nan=torch.inf, posinf=torch.inf).item()

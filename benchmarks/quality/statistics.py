"""Means with bootstrap confidence intervals."""

import math
from typing import TypedDict

import torch
from torch import Tensor

RESAMPLES = 4000


class Estimate(TypedDict):
    mean: float
    low: float
    high: float


def estimate(values: Tensor) -> Estimate:
    """The mean of (N,) values, and its 95% percentile interval. Pass differences for a paired one."""
    values = values.double().cpu()
    picks = torch.randint(len(values), (RESAMPLES, len(values)), generator=torch.Generator().manual_seed(0))
    low, high = values[picks].mean(1).quantile(values.new_tensor([0.025, 0.975])).tolist()
    return Estimate(mean=round(values.mean().item(), 6), low=round(low, 6), high=round(high, 6))


def geometric(values: Tensor) -> Estimate:
    """The same for the geometric mean of positive values, which a few huge ones do not decide."""
    logs = estimate(values.log())
    mean, low, high = (round(math.exp(x), 6) for x in (logs["mean"], logs["low"], logs["high"]))
    return Estimate(mean=mean, low=low, high=high)

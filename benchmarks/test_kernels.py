"""Each op against its torch definition, and against the measured bandwidth or matmul ceiling.

The shapes are AnimateDiff's finest level. Memory-bound ops get four guided videos, far more than the cache.
"""

from functools import partial

import pytest
import torch

from benchmarks import costs, timing
from freqprior_fast.accuracy import distance
from freqprior_fast.ops.ddim_step import COLUMNS, ddim_step
from freqprior_fast.ops.table import KERNELS, TORCH
from freqprior_fast.ops.upsample import phase_weights

pytestmark = pytest.mark.gpu
CALLS = 5
ONE, FOUR = (2, 16, 64, 64), (8, 16, 64, 64)


def draw(*size, std=1.0):
    return std * torch.randn(size, device=timing.DEVICE, dtype=torch.float16)


def norm(across_frames, skip=0):
    extra = {"skip": draw(*FOUR, skip)} if skip else {"skip": None, "shift": draw(1, 320)}
    options = {"groups": 32, "eps": 1e-5, "across_frames": across_frames, "silu": True}
    return "group_norm", (draw(*FOUR, 320), *draw(2, 320 + skip)), options | extra


MEMORY_BOUND = {
    "GroupNorm + SiLU + time, per frame": partial(norm, False),
    "GroupNorm + SiLU + time, across frames": partial(norm, True),
    "GroupNorm + SiLU with a skip": partial(norm, False, 640),
    "LayerNorm + position": lambda: ("layer_norm", (draw(*FOUR, 320), draw(320), draw(16, 320), 1e-5), {}),
    "temporal attention": lambda: ("attention", draw(8, 16, 4096, 3, 8, 40).transpose(1, 2).unbind(3), {}),
    "text attention": lambda: (
        "attention",
        (draw(128, 1, 4096, 8, 40), *draw(128, 1, 77, 2, 8, 40).unbind(3)),
        {},
    ),
    "linear + bias + residual": lambda: (
        "linear",
        (draw(*FOUR, 320), draw(320, 320, std=0.05), draw(320), draw(*FOUR, 320)),
        {},
    ),
}
MATMUL_BOUND = {
    "GEGLU": lambda: (
        "geglu",
        (draw(*ONE, 320), draw(2560, 320, std=0.05), draw(2560), draw(*ONE, 1280)),
        {},
    ),
    "spatial attention": lambda: ("attention", draw(2, 16, 4096, 3, 8, 40).unbind(3), {}),
    "3×3 convolution + bias + residual": lambda: (
        "conv",
        (draw(32, 64, 64, 320), draw(320, 3, 3, 320, std=0.02), draw(320), draw(32, 64, 64, 320)),
        {},
    ),
    "upsampling": lambda: (
        "upsample",
        (draw(32, 32, 32, 640), phase_weights(draw(640, 3, 3, 640, std=0.02)).contiguous(), draw(640)),
        {},
    ),
}


def time_kernel(benchmark, case, rival, run, share, floor):
    timing.measure(benchmark, f"kernel {case}", rival, timing.captured(run, CALLS), 10, calls=CALLS)
    benchmark.extra_info[share] = round(CALLS * floor / benchmark.stats.stats.median, 3)


@pytest.mark.parametrize("rival", ["torch", "ours"])
@pytest.mark.parametrize("case", MEMORY_BOUND | MATMUL_BOUND)
def test_op(benchmark, case, rival):
    op, args, kwargs = (MEMORY_BOUND | MATMUL_BOUND)[case]()
    want = getattr(TORCH, op)(*args, **kwargs).clone()
    run = partial(getattr(KERNELS if rival == "ours" else TORCH, op), *args, **kwargs)
    got = run()
    assert distance(got, want) < 2e-3
    cost = costs.count(op, args, kwargs, got)
    if case in MEMORY_BOUND:
        time_kernel(benchmark, case, rival, run, "bandwidth_share", cost.bytes / timing.copy_bandwidth())
    else:
        time_kernel(benchmark, case, rival, run, "matmul_share", cost.flops / timing.matmul_rate())


@pytest.mark.parametrize("rival", ["torch", "ours"])
def test_ddim_step(benchmark, rival):
    start, output = draw(256, 4, 16, 64, 64), draw(512, 16, 64, 64, 4).movedim(-1, 1)
    history = torch.zeros_like(start, dtype=torch.float32)
    row = dict.fromkeys(COLUMNS, 0.3) | {"clip": 9.0, "sigma": 0.0, "momentum": 0.0}
    table, index = history.new_tensor([[*row.values()]]), history.new_zeros(1, dtype=torch.int64)
    want, got = start.clone(), start.clone()
    ddim_step(want, output, history, history, table, index, kernels=False)
    run = partial(ddim_step, got, output, history, history, table, index, kernels=rival == "ours")
    run()
    assert distance(got, want) < 1e-3
    moved = 2 * start.nbytes + output.nbytes + history.nbytes
    time_kernel(
        benchmark, "guidance + DDIM step", rival, run, "bandwidth_share", moved / timing.copy_bandwidth()
    )

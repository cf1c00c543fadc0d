"""How the suite times things, and the two ceilings that it measures them against."""

import gc
import time
from collections.abc import Callable, Mapping
from functools import cache
from statistics import median
from typing import Any, TypeVar

import torch

from freqprior_fast.ops.tuning import microseconds

T = TypeVar("T")
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE = torch.float16 if ON_GPU else torch.float32
TOLERANCE = 0.05 if ON_GPU else 0.005  # between two videos in half precision; rounding to bytes
SMALL = {} if ON_GPU else {"height": 64, "width": 64, "num_frames": 8, "num_inference_steps": 10}
"""Two cores cannot make a full-size video in minutes."""


def finish() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def stopwatch(run: Callable[[], T]) -> tuple[T, float]:
    finish()
    start = time.perf_counter()
    result = run()
    finish()
    return result, time.perf_counter() - start


def captured(run: Callable[[], object], calls: int = 1) -> Callable[[], None]:
    """`calls` runs as one CUDA graph. `run` has run before."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            run()
    return graph.replay


def start_memory() -> None:
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def measure(
    benchmark: Any, case: str, rival: str, run: Callable[[], object], rounds: int, **extra: object
) -> None:
    """Time `run` to the end of its work on the device."""
    benchmark.group = case
    benchmark.extra_info.update(rival=rival, **extra)
    benchmark.pedantic(lambda: (run(), finish())[1], setup=finish, rounds=rounds)


def in_turns(case: str, runs: Mapping[str, Callable[[], object]], rounds: int) -> list[dict[str, Any]]:
    """A row of results for each rival. They take turns, so that a machine's drifting speed favours none."""
    times: dict[str, list[float]] = {rival: [] for rival in runs}
    for _ in range(rounds):
        for rival, run in runs.items():
            times[rival].append(round(stopwatch(run)[1], 5))
    return [
        {"case": case, "rival": rival, "median": median(t), "min": min(t), "max": max(t), "rounds": rounds}
        for rival, t in times.items()
    ]


def peak_memory() -> dict[str, float]:
    """Since `start_memory`. A graph's pool counts only as reserved once it has been captured."""
    if not ON_GPU:
        return {}
    peaks = {
        "allocated_gb": torch.cuda.max_memory_allocated(),
        "reserved_gb": torch.cuda.max_memory_reserved(),
    }
    return {name: round(size / 1e9, 2) for name, size in peaks.items()}


@cache
def copy_bandwidth() -> float:
    """Bytes a second, read plus written, of a large copy."""
    source = torch.randn(1 << 29, device=DEVICE, dtype=torch.float16)
    target = torch.empty_like(source)
    return 2e6 * source.nbytes / microseconds(lambda: target.copy_(source), 20)


@cache
def matmul_rate() -> float:
    """FLOP a second of a large fp16 product of random matrices."""
    a, b = torch.randn(2, 8192, 8192, device=DEVICE, dtype=torch.float16)
    return 2e6 * 8192**3 / microseconds(lambda: a @ b.T, 10)

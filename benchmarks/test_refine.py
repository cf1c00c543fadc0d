"""The refinement against the paper's equations in plain torch, with a cached mask and draws on the device.

A round is a burst of calls and one synchronisation, as in `torch.utils.benchmark`; the figures are per
call. `extra_info["latency"]` is the median, in seconds, of a lone call with its own synchronisation.
"""

import itertools
import statistics
import timeit
from contextlib import contextmanager

import pytest
import torch

import freqprior_fast as fp
from benchmarks.timing import DEVICE, ON_GPU, finish
from freqprior_fast import reference
from freqprior_fast.accuracy import distance
from tests.support.refinement import PATHS, expected, running

SHAPES = {
    "animatediff": (1, 4, 16, 64, 64),
    "modelscope": (1, 4, 16, 32, 32),
    "videocrafter": (1, 4, 16, 40, 40),
    "batch64": (64, 4, 16, 64, 64),
}
COMPILE_MODES = {"reference-compiled": "default", "reference-compiled-graphs": "reduce-overhead"}
RIVALS = ["reference", *PATHS, *COMPILE_MODES]
BURST, ROUNDS = (10, 30) if ON_GPU else (1, 30)


@contextmanager
def contender(rival, z_noise, generator):
    """Yields a function of the noise, or of None to draw it, and the axis on which a draw stacks the four."""
    if rival in PATHS:
        with running(rival) as backend:
            yield lambda noise: fp.refine(z_noise, noise=noise, generator=generator, backend=backend), 1
        return
    mask = reference.low_pass_mask(z_noise.shape, fp.LowPass()).to(z_noise)
    refine = reference.refine
    if rival in COMPILE_MODES:
        torch.compiler.reset()  # past a few shapes, Dynamo would run the function uncompiled
        refine = torch.compile(refine, mode=COMPILE_MODES[rival], dynamic=False, fullgraph=True)

    def run(noise):
        # One launch, and four contiguous tensors: the cheapest draw for the reference.
        noise = noise or torch.randn(4, *z_noise.shape, generator=generator, device=DEVICE).unbind()
        return refine(z_noise, mask, 0.8, *noise)

    yield run, 0


@pytest.mark.parametrize("source", ["supplied", "drawn"])
@pytest.mark.parametrize("case", SHAPES)
@pytest.mark.parametrize("rival", RIVALS)
@torch.no_grad()
def test_refine(benchmark, rival, case, source):
    if not ON_GPU and (rival not in ("reference", "torch") or case == "batch64"):
        pytest.skip("needs a CUDA device")
    shape, generator = SHAPES[case], torch.Generator(DEVICE).manual_seed(0)
    z_noise = torch.randn(shape, generator=generator, device=DEVICE)
    benchmark.group = f"refine {case} {'x'.join(map(str, shape))}, noise {source}"
    benchmark.extra_info["rival"] = rival

    with contender(rival, z_noise, generator) as (run, axis):
        draws = torch.randn(
            *shape[:axis], 4, *shape[axis:], generator=generator.manual_seed(1), device=DEVICE
        )
        noise = tuple(draw.clone() for draw in draws.unbind(axis))
        want = expected(z_noise, noise, fp.LowPass())
        given = noise if source == "supplied" else None
        for _ in range(3):  # torch.compile records its graph on the second call
            generator.manual_seed(1)
            assert distance(run(given), want) < 1e-5

        calls = itertools.count(1)

        def call_in_burst():
            run(given)
            if next(calls) % BURST == 0:
                finish()

        benchmark.pedantic(call_in_burst, iterations=BURST, rounds=ROUNDS, warmup_rounds=5)
        lone = timeit.repeat(lambda: (run(given), finish()), number=1, repeat=ROUNDS)
        benchmark.extra_info["latency"] = statistics.median(lone)

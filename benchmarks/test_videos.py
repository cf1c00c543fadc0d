"""Whole videos at the paper's settings: prompt in, PIL frames out."""

from contextlib import ExitStack
from functools import cache, partial

import pytest

import freqprior_fast as fp
from benchmarks import models, timing
from benchmarks.rivals import RIVALS, paper, pixels, plain, video
from freqprior_fast.accuracy import distance
from freqprior_fast.denoisers.fused import FusedModel
from freqprior_fast.denoisers.vae import FusedDecoder

SHORT = {"num_inference_steps": 4}

whole_references = {}


def oracle_of(rival):
    """What the rival's video must equal; None where it is another method."""
    if "FreeInit" in rival or "approximate" in rival:
        return None
    return plain if "plain" in rival or "iterations=0" in rival else paper


def packed_gb(pipe, family):
    latents, _, arguments = models.call_inputs(family, pipe.unet)
    model, decoder = FusedModel(pipe.unet, kernels=False), FusedDecoder(pipe.vae, kernels=False)
    model.refresh(arguments, latents.shape, 2)
    decoder.refresh()
    return round((model.packing.bytes + decoder.packing.bytes) / 1e9, 2)


@pytest.fixture(scope="module")
def short_video(pipelines):
    @cache
    def make(family, oracle):
        with oracle(pipelines(family)) as generate:
            return pixels(video(generate, **family.settings | timing.SMALL | SHORT))

    return make


@pytest.mark.parametrize("rival", RIVALS)
@pytest.mark.parametrize("name", models.FAMILIES)
def test_video(benchmark, pipelines, short_video, name, rival):
    family = models.FAMILIES[name]
    if not timing.ON_GPU and rival not in ("reference", "ours"):
        pytest.skip("needs a CUDA device")
    if "FreeInit" in rival and family is not models.ANIMATEDIFF:
        pytest.skip("diffusers has no FreeInit for ModelScope")
    if "xformers" in rival:
        pytest.importorskip("xformers.ops")
    pipe, settings, oracle = pipelines(family), family.settings | timing.SMALL, oracle_of(rival)
    want = oracle and short_video(family, oracle)
    extra, made = {"packed_gb": packed_gb(pipe, family)} if rival == "ours" else {}, []

    headline = rival == "reference" or "ours" in rival or "compile" in rival
    rounds = 2 if headline else 1

    timing.start_memory()
    with RIVALS[rival](pipe) as generate:
        # A short video checks the result and warms up. torch.compile records the decoder on its second call.
        for _ in range(2 if "compile" in rival else 1):
            got = pixels(video(generate, **settings | SHORT))
        assert got.std() > 1
        assert oracle is None or distance(got, want) < timing.TOLERANCE
        case = f"video {name}" + ("" if timing.ON_GPU else " at 8×64², 10 steps")
        timing.measure(benchmark, case, rival, lambda: made.append(video(generate, **settings)), rounds)
        if rival.startswith("ours"):
            report = fp.report(pipe)
            extra |= {
                "denoiser_calls": report.denoiser_calls,
                "stages": {k: round(s, 4) for k, s in report.seconds.items()},
            }
    if rival == "reference":
        whole_references[name] = pixels(made[-1])
    elif oracle is paper and name in whole_references:
        extra["distance"] = round(distance(pixels(made[-1]), whole_references[name]), 5)
    benchmark.extra_info.update(extra | timing.peak_memory())


def test_demo_video(record):
    runs, prompt = {}, "a red circle moving right"
    with ExitStack() as stack:
        for rival in ["reference", "ours", "plain stock video", "reference, torch.compile reduce-overhead"]:
            pipe, settings = models.load("demo", None, timing.DEVICE, timing.DTYPE)
            with oracle_of(rival)(pipe) as generate:
                want = pixels(video(generate, prompt, **settings))
            runs[rival] = partial(video, stack.enter_context(RIVALS[rival](pipe)), prompt, **settings)
            for _ in range(2):
                assert distance(pixels(runs[rival]()), want) < timing.TOLERANCE
        rows = timing.in_turns("video demo", runs, 15)
    for row in rows:
        record(row)

"""Prove, then use: a path that is wrong or broken is dropped under "auto", and raises if it was named."""

import pytest

import freqprior_fast as fp
from freqprior_fast.denoisers.fused import FusedDenoiser
from freqprior_fast.denoisers.vae import FusedDecoder
from freqprior_fast.sampling import graphs, proofs
from tests.support import DEVICE
from tests.support.paths import assert_close, assert_ran
from tests.support.pipelines import animatediff, noise, run, run_reference, scheduler


@pytest.fixture(autouse=True)
def nothing_proved_yet(monkeypatch):
    monkeypatch.setattr(proofs, "verdicts", {})


def broken(*args, **kwargs):
    raise RuntimeError("no kernel image")


def halved(function):
    return lambda *args, **kwargs: function(*args, **kwargs) / 2


def replace_capture(monkeypatch, capture):
    monkeypatch.setattr(graphs.RECORDERS[DEVICE.type], "capture", capture)


FAULTS = {
    "wrong denoiser": (
        lambda patch: patch.setattr(FusedDenoiser, "__call__", halved(FusedDenoiser.__call__)),
        {"denoiser": "fused"},
        ("stock", True),
    ),
    "broken denoiser": (
        lambda patch: patch.setattr(FusedDenoiser, "load", broken),
        {"denoiser": "fused"},
        ("stock", True),
    ),
    "wrong replay": (
        lambda patch: replace_capture(patch, lambda self, function: lambda: None),
        {"cuda_graph": True},
        ("fused", False),
    ),
    "broken capture": (lambda patch: replace_capture(patch, broken), {"cuda_graph": True}, ("fused", False)),
}


@pytest.mark.parametrize(("plant", "named", "ran"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_path(monkeypatch, plant, named, ran):
    pipe = animatediff()
    want = run_reference(pipe)
    plant(monkeypatch)
    with pytest.warns(RuntimeWarning, match="falling back") as warned:
        results = [run(fp.enable(pipe)) for _ in range(2)]
    assert sum("falling back" in str(warning.message) for warning in warned) == 1
    assert_ran(pipe, *ran)
    assert any("first r" in reason for reason in fp.report(pipe).fallbacks)
    for got in results:
        assert_close(got, want)
    with pytest.raises(fp.UnsupportedError, match="cannot run"):
        run(fp.enable(pipe, **named))


def test_a_wrong_decoder(monkeypatch):
    pipe = animatediff()
    want = run_reference(pipe, output_type="pt")
    monkeypatch.setattr(FusedDecoder, "__call__", halved(FusedDecoder.__call__))
    with pytest.warns(RuntimeWarning, match="falling back from the fused VAE decoder"):
        assert_close(run(fp.enable(pipe), output_type="pt"), want)


def test_the_decoder_is_proved_on_the_very_batch_that_it_serves(monkeypatch):
    pipe, batches, decode = fp.enable(animatediff(), iterations=0), [], FusedDecoder.__call__
    monkeypatch.setattr(FusedDecoder, "__call__", lambda self, z: batches.append(len(z)) or decode(self, z))
    run(pipe, output_type="pt", decode_chunk_size=3)
    assert batches == [3, 1] and sum(case[0] == "decoder" for case in proofs.verdicts) == 2


def test_a_wrong_step_kernel(monkeypatch):
    monkeypatch.setattr("freqprior_fast.kernels.ddim_step.ddim_step", lambda *args: None)
    with pytest.raises(fp.UnsupportedError, match="backend='triton' cannot run: its first result"):
        fp.search(lambda z, t: z, noise(1, 4, 2, 4, 4), scheduler(), num_inference_steps=4, backend="triton")


def test_the_users_own_error_is_not_held_against_a_path():
    pipe = fp.enable(animatediff())
    embeds = noise(1, 8, 5)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        run(pipe, prompt=None, prompt_embeds=embeds, negative_prompt_embeds=embeds)
    assert not any(proofs.verdicts.values())

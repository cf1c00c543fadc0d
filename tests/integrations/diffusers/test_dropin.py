import copy
import inspect
import pickle
import re
import subprocess
import sys

import nvtx
import pytest
import torch
from diffusers import AnimateDiffPipeline, EulerAncestralDiscreteScheduler

import freqprior_fast as fp
from freqprior_fast.accuracy import distance
from freqprior_fast.sampling import graphs
from tests.support import DEVICE
from tests.support.paths import (
    FASTEST,
    assert_close,
    assert_differs,
    assert_matches_reference,
    assert_ran,
    captured,
    every_path,
)
from tests.support.pipelines import SETTINGS, animatediff, modelscope, run, run_reference, scheduler, seeded

both_families = pytest.mark.parametrize("build", [animatediff, modelscope])


@both_families
@every_path
def test_an_enabled_call_is_the_reference(build, path):
    assert_matches_reference(build(), path)


@both_families
def test_linspace_spacing(build):
    pipe = build(scheduler=scheduler(timestep_spacing="linspace"))
    assert_matches_reference(pipe, num_inference_steps=8)
    assert fp.report(pipe).denoiser_calls == 5 + 5 + 8


def test_25_steps_make_57_denoiser_calls_under_one_progress_bar(capsys):
    pipe = fp.enable(animatediff(), **FASTEST)
    pipe.set_progress_bar_config(disable=False)
    run(pipe, num_inference_steps=25)
    assert fp.report(pipe).denoiser_calls == 16 + 16 + 25
    shown = re.findall(r"(\d+)/(\d+) ", capsys.readouterr().err)
    assert {total for _, total in shown} == {"57"} and shown[-1] == ("57", "57")


@captured
def test_two_graphs_serve_every_prompt_seed_guidance_and_schedule(path):
    pipe = fp.enable(animatediff(), **path)
    first = run(pipe)
    kept = first.clone()
    assert fp.report(pipe).captures == 2
    other = {"prompt": "a dog", "guidance_scale": 3.0, "num_inference_steps": 5, "eta": 0.5}
    got = run(pipe, generator=seeded(1), **other)
    assert fp.report(pipe).captures == 0
    assert_close(got, run_reference(animatediff(), generator=seeded(1), **other))
    assert first.equal(kept)
    run(fp.enable(pipe, search_steps=1, ratio=0.5, **path))
    assert fp.report(pipe).captures == 0


def test_the_defaults_take_the_fastest_path_and_say_what_they_passed_over(monkeypatch):
    monkeypatch.delitem(graphs.RECORDERS, "cpu")
    pipe = animatediff()
    assert_matches_reference(pipe, {})
    report, on_gpu = fp.report(pipe), DEVICE.type == "cuda"
    assert_ran(pipe, "fused", on_gpu)
    assert report.backend in (("cuda", "triton") if on_gpu else ("torch",))
    assert len(report.fallbacks) == (report.backend != "cuda")
    assert on_gpu or "triton backends, and CUDA graphs: the model is on cpu" in str(report)
    assert all(report.seconds[stage] > 0 for stage in ("prepare", "load", "search", "refine", "generate"))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU can meet them")
@pytest.mark.parametrize("option", [{"cuda_graph": True}, {"backend": "cuda"}])
def test_an_explicit_choice_that_cannot_be_met_raises(monkeypatch, option):
    monkeypatch.delitem(graphs.RECORDERS, "cpu")
    with pytest.raises(fp.UnsupportedError, match="not on a CUDA device"):
        run(fp.enable(animatediff(), **option))


@both_families
@pytest.mark.parametrize("enabled", [False, True])
def test_find_prior_on_a_plain_pipeline_is_the_enabled_call(build, enabled):
    plain = build(scheduler=scheduler(EulerAncestralDiscreteScheduler))
    options = {"ratio": 0.5} if enabled else {}
    pipe = fp.enable(copy.deepcopy(plain), **options)
    generator, state = seeded(), torch.get_rng_state()
    prior = fp.find_prior(pipe if enabled else plain, "a cat", generator=generator, **SETTINGS)
    assert type(plain) is type(build())
    assert_close(run(pipe), run(plain, latents=prior, generator=generator))
    assert torch.get_rng_state().equal(state)


def test_with_no_generator_the_global_seed_decides():
    pipe = animatediff()
    torch.manual_seed(3)
    want = run_reference(pipe, generator=None, eta=1.0)
    torch.manual_seed(3)
    assert_close(run(fp.enable(pipe, **FASTEST), generator=None, eta=1.0), want)


@pytest.mark.gpu
def test_a_generator_on_the_gpu():
    pipe = animatediff()
    want = run_reference(pipe, generator=torch.Generator(DEVICE).manual_seed(0), eta=1.0)
    got = run(fp.enable(pipe, **FASTEST), generator=torch.Generator(DEVICE).manual_seed(0), eta=1.0)
    assert_close(got, want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_at_most_twice_as_far_from_float32_as_stock(dtype):
    latents = torch.randn(1, 4, 4, 8, 8, generator=seeded(1)).to(dtype)
    pipe = animatediff().to(dtype=dtype)
    stock = run_reference(pipe, latents=latents)
    exact = run_reference(copy.deepcopy(pipe).to(dtype=torch.float32), latents=latents.float())
    got = run(fp.enable(pipe, **FASTEST), latents=latents)
    assert got.dtype == dtype
    assert distance(got, exact) <= 2 * distance(stock, exact)


def test_enabling_touches_one_instance_and_disabling_undoes_it():
    pipe, other = animatediff(), animatediff()
    plain = run(pipe)
    before = dict(vars(pipe))
    assert fp.enable(pipe) is pipe
    assert vars(pipe) == before and type(other) is AnimateDiffPipeline
    assert inspect.signature(pipe.__call__) == inspect.signature(other.__call__)
    assert_differs(run(pipe), plain)
    assert pipe.unet is before["unet"] and pipe.scheduler is before["scheduler"]
    assert fp.disable(fp.disable(pipe)) is pipe
    assert type(pipe) is AnimateDiffPipeline and vars(pipe) == before
    assert run(pipe).equal(plain)


def test_enabling_again_replaces_the_options():
    pipe = fp.enable(fp.enable(animatediff(), iterations=3, ratio=0.1), mid_timestep=600)
    assert_close(run(pipe), run_reference(animatediff(), {"mid_timestep": 600}))
    with pytest.raises(ValueError, match="ratio is 2"):
        fp.enable(pipe, ratio=2)


def test_a_report_needs_a_finished_call():
    pipe = animatediff()
    with pytest.raises(ValueError, match="not enabled"):
        fp.report(pipe)
    with pytest.raises(ValueError, match="call the pipeline first"):
        fp.report(fp.enable(pipe))


@pytest.mark.parametrize("clone", [copy.deepcopy, copy.copy, lambda pipe: pickle.loads(pickle.dumps(pipe))])
def test_a_copy_is_enabled_with_caches_of_its_own(clone):
    pipe = fp.enable(animatediff(), ratio=0.5, **FASTEST)
    want = run(pipe)
    twin = clone(pipe)
    fp.disable(pipe)
    assert_close(run(twin), want)
    assert fp.report(twin).captures == 2


def test_save_pretrained_writes_a_plain_pipeline(tmp_path):
    pipe = animatediff()
    plain = run(pipe)
    run(fp.enable(pipe))
    pipe.save_pretrained(tmp_path)
    loaded = AnimateDiffPipeline.from_pretrained(tmp_path).to(DEVICE)
    assert "freqprior" not in (tmp_path / "model_index.json").read_text()
    assert_close(run(loaded), plain)


@pytest.mark.parametrize("through_instance", [False, True])
def test_from_pipe_gives_a_plain_pipeline_on_the_same_parts(through_instance):
    pipe = animatediff()
    plain = run(pipe)
    want = run(fp.enable(pipe, **FASTEST))
    derived = (pipe if through_instance else AnimateDiffPipeline).from_pipe(pipe)
    assert type(derived) is AnimateDiffPipeline and derived.unet is pipe.unet
    assert_close(run(derived), plain)
    assert_close(run(fp.enable(derived, **FASTEST)), want)


def test_nvtx_ranges_name_each_stage_pass_and_step(monkeypatch):
    pipe = fp.enable(animatediff(), **FASTEST)
    run(pipe, output_type="pt")
    names, annotate = [], nvtx.annotate
    monkeypatch.setattr(
        nvtx, "annotate", lambda name, **kwargs: names.append(name) or annotate(name, **kwargs)
    )
    run(pipe, output_type="pt")
    assert ", ".join(names) == (
        "search, pass 0, load, step 0, step 1, refine, search, pass 1, step 0, step 1, refine, "
        "generate, step 0, step 1, step 2, step 3, decode, decode"
    )


def test_search_needs_no_diffusers():
    script = "import sys, freqprior_fast as fp; fp.search; print({'diffusers', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"

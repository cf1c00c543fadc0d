import pytest
import torch
from diffusers import EulerDiscreteScheduler

import freqprior_fast as fp
from tests.support.paths import FASTEST, PATHS, assert_close, assert_differs, assert_matches_reference
from tests.support.pipelines import SETTINGS, animatediff, modelscope, run, scheduler, seeded


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"method": "freeinit"}, 12),
        ({"method": "gaussian", "sigma": 0.9}, 4),
        ({"method": "mixed", "alpha": 0.5}, 4),
        ({"method": "progressive", "alpha": 2.0}, 4),
        ({"iterations": 1, "mid_timestep": 0}, 8),
        ({"iterations": 3, "ratio": 0.6, "low_pass": fp.LowPass("box", 0.5, 0.5)}, 10),
        ({"low_pass": torch.rand(4, 8, 8, generator=seeded())}, 8),
    ],
)
def test_each_prior_is_the_references(options, calls):
    pipe = animatediff(scheduler=scheduler(EulerDiscreteScheduler))
    assert_matches_reference(pipe, options=options)
    assert fp.report(pipe).denoiser_calls == calls


@pytest.mark.parametrize("options", [{"iterations": 0}, {"method": "gaussian"}])
def test_no_refinement_is_the_stock_video(options):
    pipe = animatediff()
    plain = run(pipe)
    assert run(fp.enable(pipe, **PATHS["stock-eager"], **options)).equal(plain)
    assert_close(run(fp.enable(pipe, **FASTEST, **options)), plain)


@pytest.mark.parametrize(
    ("theirs", "low_pass"),
    [
        ({}, fp.LowPass()),
        (
            {"method": "gaussian", "spatial_stop_frequency": 0.3, "temporal_stop_frequency": 0.6},
            fp.LowPass("gaussian", spatial=0.3, temporal=0.6),
        ),
        (
            {"method": "ideal", "spatial_stop_frequency": 0.2, "temporal_stop_frequency": 0.3},
            fp.LowPass("ideal", spatial=(2 * 0.2) ** 0.5, temporal=0.3 * (2 / 0.2) ** 0.5),
        ),
    ],
    ids=["butterworth", "gaussian", "ideal"],
)
def test_freeinit_is_diffusers_free_init_for_the_same_seed(theirs, low_pass):
    pipe = animatediff()
    pipe.enable_free_init(num_iters=3, **theirs)
    want = run(pipe)
    pipe.disable_free_init()
    assert_close(run(fp.enable(pipe, method="freeinit", iterations=2, low_pass=low_pass, **FASTEST)), want)


@pytest.mark.parametrize("build", [animatediff, modelscope])
@pytest.mark.parametrize("kind", [None, EulerDiscreteScheduler])
def test_search_steps_give_the_same_prior_through_every_way_in(build, kind):
    pipe = build(scheduler=scheduler(kind) if kind else scheduler())
    settings = SETTINGS | {"num_inference_steps": 25, "guidance_scale": 1.0}
    epsilon = torch.randn(1, 4, 4, 8, 8, generator=seeded(1)).to(pipe.device)
    with torch.no_grad():
        text = pipe.encode_prompt("a cat", pipe.device, 1, False)[0]
    text = text.repeat_interleave(4 if build is animatediff else 1, 0)
    want = fp.search(
        lambda latents, timestep: pipe.unet(latents, timestep, text).sample,
        epsilon,
        pipe.scheduler,
        num_inference_steps=25,
        generator=seeded(),
        search_steps=3,
    )

    class OwnLoop(type(pipe)):
        def __call__(self, *args, **kwargs):
            return type(pipe).__base__.__call__(self, *args, **kwargs)

    for each in (pipe, OwnLoop(**pipe.components)):
        fp.enable(each, search_steps=3, **FASTEST)
        assert_close(fp.find_prior(each, "a cat", latents=epsilon, generator=seeded(), **settings), want)
        assert fp.report(each).denoiser_calls == 6


def test_six_search_steps_make_37_denoiser_calls():
    pipe = fp.enable(animatediff(), search_steps=6, **FASTEST)
    short = run(pipe, num_inference_steps=25)
    assert fp.report(pipe).denoiser_calls == 37
    assert_differs(short, run(fp.enable(pipe, iterations=0, **FASTEST), num_inference_steps=25))

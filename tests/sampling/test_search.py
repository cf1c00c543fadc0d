import copy

import diffusers
import pytest
import torch

import freqprior_fast as fp
from freqprior_fast import reference
from freqprior_fast.accuracy import distance
from freqprior_fast.sampling.runner import TABLE_ROWS
from tests.support.paths import BACKEND, assert_close
from tests.support.pipelines import noise, scheduler, seeded

SHAPE = (2, 3, 5, 6, 7)


def denoise(latents, timestep):
    return 0.9 * latents + torch.sin(latents.roll(1, 2) + timestep / 300) / 4


def by_hand(instance, steps, calls, generator, model=denoise, **step):
    """Algorithm 1, told how many calls a pass makes."""
    z = epsilon = noise(*SHAPE)
    for _ in range(2):
        instance.set_timesteps(steps, device=z.device)
        z = z * instance.init_noise_sigma
        for t in instance.timesteps[:calls]:
            output = model(instance.scale_model_input(z, t), t)
            z = instance.step(output, t, z, generator=generator, **step).prev_sample
        if instance.init_noise_sigma == 1:
            alpha = float(instance.alphas_cumprod[int(instance.timesteps[calls])])
        else:
            alpha = 1 / (1 + float(instance.sigmas[calls]) ** 2)
            z = z * alpha**0.5
        z = reference.renoise(z, epsilon, alpha, float(instance.alphas_cumprod[-1]))
        draws = torch.randn(2, 4, *SHAPE[1:], generator=generator).to(z)
        z = reference.refine(z, reference.low_pass_mask(SHAPE, fp.LowPass()), 0.8, *draws.unbind(1))
    return z


def searched(instance, steps, model=denoise, **options):
    options = {"backend": BACKEND, "generator": seeded(), **options}
    return fp.search(model, noise(*SHAPE), instance, num_inference_steps=steps, **options)


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize(
    ("name", "config", "step", "calls"),
    [
        ("DDIM", {}, {}, 16),
        ("DDIM", {"timestep_spacing": "linspace"}, {"eta": 0.6}, 17),
        ("EulerAncestralDiscrete", {"timestep_spacing": "linspace"}, {}, 17),
        ("DPMSolverMultistep", {}, {}, 17),
        ("LCM", {}, {}, 17),
    ],
)
def test_it_is_algorithm_1(name, config, step, calls, cuda_graph):
    instance = scheduler(getattr(diffusers, name + "Scheduler"), **config)
    generator, expected = seeded(), seeded()
    state = torch.get_rng_state()
    got = searched(instance, 25, generator=generator, cuda_graph=cuda_graph, **step)
    assert_close(got, by_hand(copy.deepcopy(instance), 25, calls, expected, **step))
    assert generator.get_state().equal(expected.get_state())
    assert torch.get_rng_state().equal(state)
    assert instance.num_inference_steps is None


def test_the_step_kernel_serves_a_search():
    got = searched(scheduler(), 6, backend="triton", eta=0.5)
    assert_close(got, searched(scheduler(), 6, backend="torch", eta=0.5))


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_pass_longer_than_the_table(cuda_graph):
    assert TABLE_ROWS < 67
    assert_close(searched(scheduler(), 100, cuda_graph=cuda_graph), by_hand(scheduler(), 100, 67, seeded()))


def test_a_callable_is_not_captured_unasked_and_may_keep_what_it_is_given():
    seen = []

    def keeping(latents, timestep):
        seen.append((latents, timestep))
        return denoise(latents, timestep)

    searched(scheduler(), 25, keeping)
    assert [int(timestep) for _, timestep in seen] == list(range(961, 321, -40)) * 2
    assert seen[0][0].equal(noise(*SHAPE))
    assert seen[0][1].shape == () and seen[0][1].device == seen[0][0].device


def test_a_capture_serves_one_call_alone():
    gain = 1.0

    def model(latents, timestep):
        return gain * denoise(latents, timestep)

    searched(scheduler(), 6, model, cuda_graph=True)
    gain = 0.5
    assert_close(searched(scheduler(), 6, model, cuda_graph=True), searched(scheduler(), 6, model))


@pytest.mark.parametrize("name", ["DDIM", "EulerDiscrete"])
def test_more_search_steps_come_closer_to_the_papers_prior(name):
    instance = scheduler(getattr(diffusers, name + "Scheduler"))
    full = searched(instance, 100)
    errors = [distance(searched(instance, 100, search_steps=steps), full) for steps in (2, 6, 30)]
    assert errors[0] > errors[1] > errors[2] and errors[2] < errors[0] / 10


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_prior_has_the_dtype_of_the_noise(dtype):
    got = fp.search(denoise, noise(*SHAPE).to(dtype), scheduler(), num_inference_steps=6, generator=seeded())
    assert_close(got, searched(scheduler(), 6).to(dtype), max(1e-5, 2 * torch.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"noise": torch.zeros(4, 8, 8)}, ValueError, r"shape \(4, 8, 8\)"),
        ({"noise": torch.zeros(1).expand(4096, 4, 16, 64, 64)}, ValueError, "the limit is 134,217,728"),
        ({"num_inference_steps": 0}, ValueError, "num_inference_steps is 0"),
        ({"denoise": "unet"}, ValueError, "denoise is a str"),
        ({"eta": -1}, ValueError, "eta is -1"),
        ({"scheduler": "ddim"}, ValueError, "scheduler is a str"),
        ({"low_pass": torch.ones(2, 2, 2)}, ValueError, r"\(2, 2, 2\)"),
        ({"mid_timestep": 999}, fp.UnsupportedError, "would take no step"),
        ({"denoiser": "fused"}, fp.UnsupportedError, "denoiser='fused' cannot run"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(changes, error, message):
    arguments = {"noise": noise(*SHAPE), "scheduler": scheduler(), "num_inference_steps": 6} | changes
    with pytest.raises(error, match=message):
        fp.search(**{"denoise": lambda *_: pytest.fail("the model ran")} | arguments)


def test_an_output_that_is_not_one_guided_tensor_is_refused():
    with pytest.raises(ValueError, match="denoise returned a tuple"):
        searched(scheduler(), 6, lambda latents, _: (latents,))
    with pytest.raises(ValueError, match=r"returned shape \(4, 3, 5, 6, 7\)"):
        searched(scheduler(), 6, lambda latents, _: torch.cat([latents] * 2))

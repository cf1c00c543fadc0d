import json

import pytest
import torch
from diffusers import DPMSolverMultistepScheduler

from benchmarks.quality.rules import OURS, RULES, Rule, place
from benchmarks.quality.search_steps import compare
from benchmarks.quality.subjects import GRAIN, blob_means, blobs, demo_model
from benchmarks.quality.tables import search_steps_markdown
from freqprior_fast import demo
from freqprior_fast.accuracy import distance
from freqprior_fast.config import Options
from freqprior_fast.ops.ddim_step import ddim_step
from freqprior_fast.sampling.schedule import plan_pass
from tests.support.pipelines import scheduler

START = torch.linspace(-2, 2, 9, dtype=torch.float64)


def run(table):
    """The pass, for a model whose ε is sin(z)."""
    z, history = START.clone(), torch.zeros_like(START)
    for index in range(len(table)):
        ddim_step(z, z.sin(), history, history, table.rows, torch.tensor([index]), kernels=False)
    return z


def levels(placement):
    alphas = scheduler().alphas_cumprod.double()
    return alphas[place(placement, alphas, 961, 321, 4, 16)]


@pytest.mark.parametrize("count", [4, 6, 8])
def test_our_rule_is_the_products(count):
    ddim = scheduler()
    ddim.set_timesteps(25)
    got, want = OURS.table(ddim, 961, 321, count, 16), plan_pass(ddim, Options(search_steps=count)).table
    assert got.timesteps.equal(want.timesteps)
    torch.testing.assert_close(got.rows, want.rows)


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_every_rule_spans_the_pass(rule):
    boundaries = place(rule.placement, scheduler().alphas_cumprod.double(), 961, 321, 8, 16)
    assert boundaries[[0, -1]].tolist() == [961, 321] and boundaries.diff().max() < 0


def test_2m_is_diffusers_dpm_solver():
    dpm = scheduler(DPMSolverMultistepScheduler, final_sigmas_type="sigma_min", lower_order_final=False)
    dpm.set_timesteps(4)
    dpm.sigmas = (1 / levels("uniform in t") - 1).sqrt()
    want = START
    for timestep in dpm.timesteps:
        want = dpm.step(want.sin(), timestep, want).prev_sample
    assert distance(run(Rule("uniform in t", "2M").table(scheduler(), 961, 321, 4, 16)), want) < 1e-5


def test_ipndm_steps_with_three_halves_of_epsilon_less_half_the_last():
    alphas = levels("Karras")
    sigmas, z, last = (1 / alphas - 1).sqrt(), START, START.sin()
    for i in range(4):
        epsilon = z.sin()
        x = z / alphas[i].sqrt() + (sigmas[i + 1] - sigmas[i]) * (3 * epsilon - last) / 2
        z, last = x * alphas[i + 1].sqrt(), epsilon
    assert distance(run(Rule("Karras", "iPNDM").table(scheduler(), 961, 321, 4, 16)), z) < 1e-10


def test_the_blobs_denoiser_is_tweedies_formula():
    subject = blobs(range(1, 2), 7.5, "linear")
    alpha = float(subject.scheduler.alphas_cumprod[800])
    z = subject.noise.double().requires_grad_()
    squares = (z.view(4, 1, -1) - alpha**0.5 * blob_means()).square().sum(-1)
    logs = -squares / (2 * (alpha * GRAIN**2 + 1 - alpha))
    (score,) = torch.autograd.grad((7.5 * logs[:, 1::4].logsumexp(1) - 6.5 * logs.logsumexp(1)).sum(), z)
    want = (z + (1 - alpha) * score) / alpha**0.5
    assert distance(subject.denoise(subject.noise, torch.tensor(800)), want) < 1e-4


@torch.no_grad()
def test_the_demo_subject_is_the_pipelines_first_step():
    subject = demo_model(range(1), 2.0)
    settings = demo.SETTINGS | {"num_inference_steps": 1, "output_type": "latent"}
    want = demo.load()("a red circle moving right", latents=subject.noise, **settings).frames
    subject.scheduler.set_timesteps(1)
    (timestep,) = subject.scheduler.timesteps
    got = subject.scheduler.step(subject.denoise(subject.noise, timestep), timestep, subject.noise)
    assert distance(got.prev_sample - subject.noise, want - subject.noise) < 1e-3


def test_lengthening_steps_beat_uniform_ones_and_are_drawn_as_tables():
    ours, uniform = rows = list(
        compare(blobs(range(8), 7.5, "linear"), [OURS, Rule("uniform in t", "DDIM")], [6])
    )
    assert ours["distance"][0]["mean"] < 0.02
    assert uniform["over_ours"]["low"] > 2
    text = search_steps_markdown(json.loads(json.dumps({"counts": [6], "rows": rows})))
    assert f"| uniform in t, DDIM | {100 * uniform['distance'][0]['mean']:.1f} |" in text
    assert f"| uniform in t, DDIM | {uniform['over_ours']['mean']:.2f} (" in text

import diffusers
import pytest

import freqprior_fast as fp
from tests.support.paths import FASTEST, assert_close, assert_matches_reference
from tests.support.pipelines import animatediff, modelscope, run, scheduler

LINSPACE, TRAILING = {"timestep_spacing": "linspace"}, {"timestep_spacing": "trailing"}
KARRAS = {"use_karras_sigmas": True}


def built(name, config):
    return scheduler(getattr(diffusers, name + "Scheduler"), **config)


@pytest.mark.parametrize(
    ("name", "config", "steps"),
    [
        ("DDIM", {"prediction_type": "v_prediction", "clip_sample": True}, 4),
        ("DDIM", {"prediction_type": "sample", "set_alpha_to_one": False}, 4),
        ("DDIM", {"thresholding": True, "sample_max_value": 3.0}, 4),
        ("DDIM", TRAILING, 1),
        ("EulerDiscrete", LINSPACE, 5),
        ("EulerDiscrete", KARRAS, 5),
        ("EulerDiscrete", TRAILING, 1),
        ("EulerDiscrete", TRAILING, 2),
        ("EulerAncestralDiscrete", {}, 4),
        ("HeunDiscrete", LINSPACE, 3),
        ("HeunDiscrete", KARRAS, 3),
        ("DPMSolverMultistep", {}, 5),
        ("DPMSolverMultistep", KARRAS | {"algorithm_type": "sde-dpmsolver++"}, 5),
        ("UniPCMultistep", {}, 5),
        ("DEISMultistep", {}, 5),
        ("PNDM", {"skip_prk_steps": True}, 4),
        ("PNDM", {}, 4),
        ("LCM", {}, 4),
        ("LCM", {}, 1),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else None,
)
def test_each_scheduler_keeps_the_fast_denoiser(name, config, steps):
    assert_matches_reference(animatediff(scheduler=built(name, config)), num_inference_steps=steps)


@pytest.mark.parametrize(
    ("name", "config", "arguments"),
    [
        ("DDIM", {}, {"eta": 0.8, "prompt": ["a cat", "a dog"]}),
        ("DDIM", {"thresholding": True, "sample_max_value": 3.0}, {}),
        ("EulerAncestralDiscrete", {}, {}),
    ],
)
def test_modelscope_steps_frame_by_frame(name, config, arguments):
    assert_matches_reference(modelscope(scheduler=built(name, config)), **arguments)


def test_a_hundred_steps():
    pipe = animatediff()
    assert_matches_reference(pipe, options={"iterations": 1}, num_inference_steps=100, guidance_scale=1.0)
    assert fp.report(pipe).denoiser_calls == 167


def test_the_scheduler_can_be_replaced_between_calls_with_no_new_capture():
    pipe = fp.enable(animatediff(), **FASTEST)
    run(pipe)
    pipe.scheduler = built("EulerDiscrete", {})
    got = run(pipe)
    assert fp.report(pipe).captures == 0
    assert_close(got, assert_matches_reference(animatediff(scheduler=built("EulerDiscrete", {}))))


def test_a_subclass_of_ddim_takes_its_own_steps():
    class Damped(diffusers.DDIMScheduler):
        def step(self, model_output, *args, **kwargs):
            return super().step(0.9 * model_output, *args, **kwargs)

    assert_matches_reference(animatediff(scheduler=scheduler(Damped)))

import random

import torch
from diffusers import AutoencoderKL

from benchmarks.demo.captions import KEYWORDS, caption
from benchmarks.demo.clips import SUBJECTS, Studio, prompt, spread_labels
from freqprior_fast import demo


def every_subject():
    return Studio().draw(torch.arange(len(SUBJECTS)), generator=torch.Generator().manual_seed(0))


def test_labels_name_their_subject_and_spread_over_all_of_them():
    assert prompt(0) == "a red circle moving right"
    assert sorted(spread_labels(len(SUBJECTS))) == list(range(len(SUBJECTS)))


def test_the_first_subject_is_red_and_its_columns_increase():
    video = Studio().pixels(every_subject())[0]
    red = (video[:, 0] > 0.9) & (video[:, 1:] < 0.2).all(1)
    columns = torch.stack([frame.nonzero()[:, 1].float().mean() for frame in red])
    assert (columns.diff() > 2).all()


def test_a_shape_never_leaves_the_picture():
    area = every_subject().coverage.sum((2, 3))
    assert (area.amin(1) > 0.98 * area.amax(1)).all()


def test_scaled_latents_have_about_unit_power():
    scale = AutoencoderKL.load_config(demo.FOLDER / "vae")["scaling_factor"]
    assert 0.8 < (scale * Studio().latents(every_subject())).square().mean() < 1.25


def test_captions_are_true_and_a_tenth_are_empty():
    rng = random.Random(0)
    texts = [caption(5, rng) for _ in range(1000)]
    assert {word.strip(",.") for text in texts for word in text.split()} & {*KEYWORDS} == {*SUBJECTS[5]}
    assert 70 < texts.count("") < 130

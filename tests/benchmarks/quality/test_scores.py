"""The measurements, against drawn clips whose answers are known."""

import pytest
import torch
from torch.nn import functional

from benchmarks.demo.clips import SUBJECTS, Clips, Studio, coverage
from benchmarks.quality.scores import score
from tests.support import DEVICE

LABELS = torch.arange(len(SUBJECTS))


@pytest.fixture(scope="module")
def clips():
    return Studio().draw(LABELS, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def videos(clips):
    return Studio().pixels(clips).to(DEVICE)


def noise(like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)


@pytest.mark.parametrize("grain", [0, 0.02])
def test_true_clips_match_their_prompts_at_their_true_speed(clips, videos, grain):
    scores = score(videos + grain * noise(videos), LABELS)
    assert scores.colour.min() == scores.shape.min() == scores.direction.min() == 1
    speed = (clips.centre[:, 1] - clips.centre[:, 0]).norm(dim=-1)
    torch.testing.assert_close(scores.motion.cpu(), speed, atol=0.05, rtol=0)
    assert scores.jitter.max() < 0.15
    assert scores.consistency.min() > (0.95 if grain else 0.99)


@pytest.mark.parametrize("offset", [1, 4, 12, 17, 34, 47, 63])
def test_a_word_is_matched_only_where_it_is_true(videos, offset):
    asked = (LABELS[::5] + offset) % len(SUBJECTS)
    scores = score(videos[::5], asked)
    for word, got in enumerate((scores.colour, scores.shape, scores.direction)):
        pairs = zip(LABELS[::5], asked, strict=True)
        assert got.tolist() == [SUBJECTS[drawn][word] == SUBJECTS[label][word] for drawn, label in pairs]


def test_faults_too_small_to_fail_a_clip_are_still_measured(clips, videos):
    true = score(videos[:1], LABELS[:1])
    travel = clips.centre[0, -1] - clips.centre[0, 0]
    assert true.heading_error.item() == pytest.approx(travel[1].atan2(travel[0]).rad2deg().abs(), abs=0.5)
    assert true.colour_error.item() < 0.01 and true.overlap.item() > 0.97

    tinted = videos[:1] - 0.1 * clips.coverage[:1, :, None].to(DEVICE) * (videos[:1] > 0.9)
    squashed = functional.interpolate(videos[0], (56, 64), mode="bilinear")
    squashed = functional.pad(squashed, (0, 0, 4, 4), mode="replicate")[None]
    scores = score(torch.cat([tinted, squashed]), LABELS[[0, 0]])
    assert scores.colour.min() == scores.shape.min() == 1
    assert scores.colour_error[0].item() == pytest.approx(0.1, abs=0.01)
    assert scores.overlap[1].item() < true.overlap.item() - 0.03


def test_a_still_clip_has_no_motion_and_no_direction(videos):
    scores = score(videos[::5, :1].expand(-1, 8, -1, -1, -1), LABELS[::5])
    assert scores.motion.max() < 1e-4
    assert scores.direction.max() == 0
    assert (scores.heading_error - 90).abs().max() < 1


def test_blank_and_noisy_pictures_match_nothing(videos):
    for pictures in (torch.zeros_like(videos[::5]), (0.5 + 0.3 * noise(videos[::5])).clamp(0, 1)):
        scores = score(pictures, LABELS[::5])
        assert scores.colour.max() == scores.shape.max() == scores.direction.max() == 0
        assert scores.consistency.abs().max() < 0.1


def test_two_circles_are_not_a_circle(videos):
    both = torch.maximum(videos[:1, [0, 7]], videos[:1, [7, 0]])
    assert score(both, LABELS[:1]).shape.item() == 0


def test_flicker_and_a_shaky_path_are_measured(clips, videos):
    flickering = videos[:1].clone()
    flickering[:, ::2] = flickering[:, ::2].flip(2)
    scores = score(flickering, LABELS[:1])
    assert scores.colour.item() == 0.5
    assert scores.consistency.item() < 0.3

    # These offsets have no mean and no slope, so the fitted line is the true one.
    centre = 32 + 2 * torch.tensor([1.0, -1, -1, 1, 1, -1, -1, 1])[None, :, None] * torch.tensor([0.0, 1])
    shaky = Clips(LABELS[:1], centre, coverage(LABELS[:1], centre, torch.tensor([10.0])))
    assert score(Studio().pixels(shaky), LABELS[:1]).jitter.item() == pytest.approx(2, abs=0.02)

"""From a model on the disk to frames, against the reference."""

import json
from dataclasses import replace
from pathlib import Path

import diffusers
import huggingface_hub
import numpy as np
import pytest
import torch

from freqprior_fast import LowPass
from freqprior_fast.cli import models, video
from tests.support import DEVICE, perturb, pipelines

SMALL = ["--frames", "4", "--height", "16", "--width", "16", "--steps", "4", "--dtype", "float32"]
# The other paths have tests of their own, and `doctor` and the demo run them from here.
SMALL += ["--denoiser", "stock", "--backend", "torch", "--cuda-graph", "off"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Miniature models in the layouts of the public ones."""
    root = tmp_path_factory.mktemp("models")
    pipelines.animatediff().save_pretrained(root / "animatediff")
    pipelines.sdxl().save_pretrained(root / "sdxl")
    euler = pipelines.scheduler(diffusers.EulerDiscreteScheduler)
    pipelines.modelscope(scheduler=euler).save_pretrained(root / "modelscope")
    widths = {"block_out_channels": (pipelines.WIDTH,) * 2}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        unet = diffusers.UNet2DConditionModel(
            **widths,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            sample_size=8,
            layers_per_block=1,
            norm_num_groups=4,
            attention_head_dim=1,
            cross_attention_dim=pipelines.WIDTH,
        )
        for name, layers in {"adapter": 1, "deeper adapter": 2}.items():
            sizes = {"motion_norm_num_groups": 4, "motion_num_attention_heads": 1, **widths}
            perturb(diffusers.MotionAdapter(motion_layers_per_block=layers, **sizes)).save_pretrained(
                root / name
            )
    pndm = pipelines.scheduler(diffusers.PNDMScheduler, beta_schedule="scaled_linear")
    parts = pipelines.vae(), pipelines.text_encoder(), pipelines.tokenizer(), perturb(unet), pndm
    base = diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
    base.save_pretrained(root / "base")
    return root


@pytest.fixture
def generate(cli, monkeypatch):
    """The frames that reach the encoder."""

    def run(*words):
        frames = []
        monkeypatch.setitem(video.ENCODERS, "gif", lambda video, fps: frames.append(video) or b"")
        result = cli("generate", "a cat", "-o", "cat.gif", *SMALL, *words)
        assert result.status == 0, result.err
        return frames[0]

    return run


def assert_is_reference(frames, pipe, options=None, **arguments):
    """Up to the rounding to bytes."""
    wanted = pipelines.run_reference(pipe, options, output_type="np", **arguments)[0]
    assert wanted.std() > 0.05
    np.testing.assert_allclose(frames, 255 * wanted, atol=0.6, rtol=0)


@pytest.mark.parametrize(
    ("name", "build", "guidance"),
    [
        ("animatediff", pipelines.animatediff, 7.5),
        ("sdxl", pipelines.sdxl, 7.5),
        (
            "modelscope",
            lambda: pipelines.modelscope(scheduler=pipelines.scheduler(diffusers.EulerDiscreteScheduler)),
            9,
        ),
    ],
)
def test_a_saved_pipeline_gives_the_references_video(generate, saved, name, build, guidance):
    assert_is_reference(generate("--model", saved / name), build(), guidance_scale=guidance)


def test_the_animatediff_preset_joins_a_base_and_an_adapter_under_the_papers_ddim(
    generate, saved, monkeypatch
):
    preset = models.PRESETS["animatediff"]
    assert list(preset.sampling.values()) == [16, 512, 512, 25, 7.5]
    local = replace(preset, location=str(saved / "base"), motion_adapter=str(saved / "adapter"))
    monkeypatch.setitem(models.PRESETS, "animatediff", local)
    adapter = diffusers.MotionAdapter.from_pretrained(saved / "adapter")
    parts = {"motion_adapter": adapter, "scheduler": pipelines.scheduler()}
    pipe = diffusers.AnimateDiffPipeline.from_pretrained(saved / "base", **parts).to(DEVICE)
    assert_is_reference(generate(), pipe)
    assert models.find(str(saved / "base"), str(saved / "adapter"), None).ddim == preset.ddim


def test_the_modelscope_preset_runs_the_papers_ddim(generate, saved, monkeypatch):
    preset = models.PRESETS["modelscope"]
    assert list(preset.sampling.values()) == [16, 256, 256, 50, 9]
    monkeypatch.setitem(models.PRESETS, "modelscope", replace(preset, location=str(saved / "modelscope")))
    assert_is_reference(generate("--model", "modelscope"), pipelines.modelscope())


@pytest.mark.parametrize(
    ("words", "options", "arguments"),
    [
        ("--method gaussian --sigma 0.8", {"method": "gaussian", "sigma": 0.8}, {}),
        ("--method progressive --alpha 2", {"method": "progressive", "alpha": 2}, {}),
        (
            "--iterations 1 --ratio 0.6 --mid-timestep 600 --low-pass gaussian --spatial 0.5 --temporal 0.7 "
            "--negative-prompt dog --guidance 3 --eta 0.5 --seed 9 --width 24",
            {"iterations": 1, "ratio": 0.6, "mid_timestep": 600, "low_pass": LowPass("gaussian", 0.5, 0.7)},
            {"negative_prompt": "dog", "guidance_scale": 3, "eta": 0.5, "width": 24},
        ),
    ],
)
def test_options_reach_the_prior_and_the_pipeline(generate, saved, words, options, arguments):
    frames = generate("--model", saved / "animatediff", *words.split())
    generator = pipelines.seeded(9 if "--seed" in words else 0)
    assert_is_reference(frames, pipelines.animatediff(), options, generator=generator, **arguments)


def test_compare_shows_each_priors_own_video_for_the_seed(generate, saved):
    row = generate("--model", saved / "animatediff", "--compare", "--iterations", "1")
    methods = ["gaussian", "mixed", "progressive", "freeinit", "freqprior"]
    assert row.shape[2] == 5 * 128 + 4 * video.GUTTER
    for index, method in enumerate(methods):
        left = index * (128 + video.GUTTER)
        frames = row[:, video.LABEL_HEIGHT :: 8, left : left + 128 : 8]
        assert_is_reference(frames, pipelines.animatediff(), {"method": method, "iterations": 1})


@pytest.mark.parametrize("name", models.SCHEDULERS)
def test_another_scheduler_keeps_the_betas_and_does_not_clip(monkeypatch, name):
    pipe = pipelines.animatediff(scheduler=diffusers.EulerDiscreteScheduler(beta_end=0.011))
    monkeypatch.setattr(models, "_load_checkpoint", lambda *_: pipe)
    scheduler = models.load(models.FAMILIES["AnimateDiffPipeline"], torch.float32, name).scheduler
    assert type(scheduler).__name__ == models.SCHEDULERS[name]
    assert scheduler.config.beta_end == 0.011
    assert not scheduler.config.get("clip_sample")


def test_a_hub_id_loads_from_the_cache_when_offline(saved, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    (repository / "snapshots").mkdir()
    (repository / "snapshots" / commit).symlink_to(saved / "animatediff")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    pipe = models.load(models.find("someone/tiny", None, None), torch.float32, None)
    assert torch.equal(pipe.unet.conv_in.weight, pipelines.motion_unet().conv_in.weight)


@pytest.mark.parametrize("model", ["animatediff", "modelscope", "someone/nothing", "./missing", "."])
def test_a_model_that_cannot_be_fetched_points_to_the_demo(cli, tmp_path, monkeypatch, model):
    assert huggingface_hub.constants.HF_HUB_OFFLINE
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    result = cli("generate", "a cat", "--model", model, "-o", "cat.gif")
    cause, remedy = result.err.splitlines()[-2:]
    assert result.status == 1
    assert cause.startswith("freqprior-fast: error: cannot load")
    assert "--model demo" in remedy
    assert not Path("cat.gif").exists()


def test_models_that_cannot_work_are_refused(cli, saved):
    Path("model_index.json").write_text(json.dumps({"_class_name": "WanPipeline"}))
    words = ["generate", "a cat", "-o", "cat.gif", "--model"]
    assert "is a WanPipeline; pass a model saved as" in cli(*words, ".").err
    assert "does not fit" in cli(*words, saved / "base", "--motion-adapter", saved / "deeper adapter").err


def test_frames_that_are_not_finite_are_not_written(cli, monkeypatch):
    pipe = pipelines.animatediff()
    pipe.vae.decoder.conv_out.bias.data[0] = torch.nan
    monkeypatch.setattr(models, "load", lambda *_: pipe)
    result = cli("generate", "a cat", "--model", "demo", "-o", "cat.gif", "--iterations", "0", *SMALL)
    assert "is not finite" in result.err
    assert not Path("cat.gif").exists()


def test_the_fingerprint_follows_the_weights_and_not_the_load(saved):
    source = models.find(str(saved / "animatediff"), None, None)
    first, second = (models.load(source, torch.float32, None) for _ in range(2))
    assert models.fingerprint(first) == models.fingerprint(second)
    second.unet.conv_out.weight.data *= 1.01
    assert models.fingerprint(first) != models.fingerprint(second)


def test_the_demo_makes_an_mp4_with_no_other_option(cli):
    av = pytest.importorskip("av")
    result = cli("generate", "a red circle moving right", "--model", "demo", "--steps", "4")
    assert (result.status, result.out) == (0, "a-red-circle-moving-right.mp4\n")
    assert "100%" in result.err
    with av.open(result.out.strip()) as container:
        assert [(frame.width, frame.height) for frame in container.decode(video=0)] == [(64, 64)] * 8

import diffusers
import pytest
import torch
from diffusers import AnimateDiffPipeline, EulerAncestralDiscreteScheduler, SparseControlNetModel
from diffusers.pipelines.animatediff import AnimateDiffPipelineOutput
from PIL import Image

import freqprior_fast as fp
from freqprior_fast.denoisers.fused import FusedModel
from tests.support.adapters import load_ip_adapter
from tests.support.paths import (
    FASTEST,
    PATHS,
    assert_close,
    assert_differs,
    assert_matches_reference,
    assert_ran,
    captured,
)
from tests.support.pipelines import (
    SETTINGS,
    WIDTH,
    animatediff,
    controlnet,
    latte,
    noise,
    run,
    run_reference,
    scheduler,
    sdxl,
    seeded,
)


def images(count, shade=0):
    return [
        Image.radial_gradient("L").rotate(shade).convert("RGB").crop((9 * i, shade, 200, 200))
        for i in range(count)
    ]


def controlled():
    return animatediff(diffusers.AnimateDiffControlNetPipeline, controlnet=controlnet())


def sparse(**config):
    kind = diffusers.AnimateDiffSparseControlNetPipeline
    return animatediff(kind, controlnet=controlnet(SparseControlNetModel, **config))


def pag():
    return animatediff(diffusers.AnimateDiffPAGPipeline)


@captured
@pytest.mark.parametrize(
    "arguments", [{}, {"guidance_rescale": 0.7, "denoising_end": 0.4}], ids=["plain", "rescale"]
)
def test_sdxl(path, arguments):
    assert_matches_reference(sdxl(), path, original_size=(32, 48), **arguments)


def test_sdxl_on_the_users_own_timesteps():
    pipe = sdxl(scheduler=scheduler(diffusers.EulerDiscreteScheduler))
    assert_matches_reference(pipe, timesteps=[900, 600, 300, 100], num_inference_steps=None)


@captured
def test_controlnet(path):
    assert_matches_reference(controlled(), path, conditioning_frames=images(4), control_guidance_end=0.3)


def test_two_controlnets():
    pipe = animatediff(diffusers.AnimateDiffControlNetPipeline, controlnet=[controlnet(), controlnet()])
    frames = [images(4), images(4, 90)]
    assert_matches_reference(pipe, conditioning_frames=frames, controlnet_conditioning_scale=[1.0, 0.5])


def test_the_conditioning_reaches_the_search():
    pipe = controlled()
    first, second = (
        fp.find_prior(pipe, "a cat", conditioning_frames=images(4, shade), generator=seeded(), **SETTINGS)
        for shade in (0, 90)
    )
    assert not torch.allclose(first, second, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("start", "end", "want"),
    [
        (0.0, 0.5, [1, 1, 1, 1, 1, 0]),
        (0.25, 1.0, [0, 0, 0, 1, 1, 1]),
        (0.7, 0.9, [0] * 6),
        (0.0, 0.01, [0] * 6),
    ],
)
def test_a_short_search_keeps_controlnets_window(start, end, want):
    """The six steps have their middles at 2, 7, 15, 26, 39 and 55% of the schedule."""
    pipe, scales = fp.enable(controlled(), search_steps=6, iterations=1, **FASTEST), []
    pipe.controlnet.register_forward_pre_hook(
        lambda _, args, kwargs: scales.append(kwargs["conditioning_scale"]), with_kwargs=True
    )
    settings = SETTINGS | {
        "num_inference_steps": 25,
        "control_guidance_start": start,
        "control_guidance_end": end,
    }
    fp.find_prior(pipe, "a cat", conditioning_frames=images(4), **settings)
    assert scales == want


@captured
def test_sparsectrl(path):
    assert_matches_reference(sparse(), path, conditioning_frames=images(2), controlnet_frame_indices=[0, 3])


def test_sparsectrl_samples_its_images_latent_once():
    pipe, seen = fp.enable(sparse(use_simplified_condition_embedding=True)), []
    pipe.controlnet.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["controlnet_cond"]), with_kwargs=True
    )
    run(pipe, conditioning_frames=images(1))
    assert len(seen) == 8 and all(each.equal(seen[0]) for each in seen)


def test_pag():
    pipe = pag()
    processors = pipe.unet.attn_processors
    want = assert_matches_reference(pipe, {})
    assert_ran(pipe, "stock", True)
    fp.find_prior(pipe, "a cat", **SETTINGS)
    assert pipe.unet.attn_processors == processors
    assert_close(run(pipe), want)
    assert fp.report(pipe).captures == 0
    assert_differs(run(pipe, pag_scale=0), want)
    assert_ran(pipe, "fused", True)


def test_pag_with_an_ip_adapter():
    pipe = pag()
    load_ip_adapter(pipe)
    assert_matches_reference(pipe, PATHS["stock-graph"], ip_adapter_image_embeds=[noise(2, 1, WIDTH)])


LATTE_PROMPTS = {
    "prompt": None,
    "negative_prompt": None,
    "prompt_embeds": noise(1, 8, WIDTH),
    "negative_prompt_embeds": noise(1, 8, WIDTH, seed=1),
    "mask_feature": False,
}


@pytest.mark.parametrize("options", [{}, {"method": "freeinit"}])
def test_latte(options):
    pipe = latte()
    assert_matches_reference(pipe, {}, options, output_type="pt", **LATTE_PROMPTS)
    assert_ran(pipe, "stock", True)


def test_lattes_feature_cache_starts_afresh_in_each_pass():
    pipe = latte()
    config = diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=3,
        spatial_attention_timestep_skip_range=(0, 1000),
    )
    pipe.transformer.enable_cache(config)
    run(pipe, **LATTE_PROMPTS)
    assert_matches_reference(pipe, {}, **LATTE_PROMPTS)
    assert_ran(pipe, "stock", False)


@pytest.mark.parametrize("build", [animatediff, pag])
def test_prompts_are_encoded_once(build):
    pipe, calls = fp.enable(build()), []
    pipe.text_encoder.register_forward_hook(lambda *_: calls.append(None))
    run(pipe)
    assert len(calls) == 2  # the prompt, and the empty negative one


class Wrapping(AnimateDiffPipeline):
    calls = 0

    def __call__(self, prompt, style=" in ink", **kwargs):
        self.calls += 1
        return self.render(prompt + style, **kwargs)

    def render(self, prompt, **kwargs):
        return super().__call__(prompt, **kwargs)

    def decode_latents(self, latents, decode_chunk_size=16):
        return -super().decode_latents(latents, decode_chunk_size)


def test_a_subclass_that_wraps_the_call_runs_once_on_the_fastest_path():
    pipe = animatediff(Wrapping)
    assert_matches_reference(pipe, output_type="pt")
    pipe.calls = 0
    generator = seeded()
    prior = fp.find_prior(pipe, "a cat", generator=generator, **SETTINGS)
    enabled = run(pipe)
    assert pipe.calls == 2 and fp.report(pipe).captures == 0
    assert_close(enabled, run(fp.disable(pipe), latents=prior, generator=generator))


class OwnLoop(AnimateDiffPipeline):
    """Changes its prompt in place, and gives the two halves of the batch different latents."""

    @torch.no_grad()
    def __call__(self, prompt, num_frames, height, width, num_inference_steps, generator, latents=None, **_):
        text = torch.cat(self.encode_prompt(prompt, self.device, 1, True)).repeat_interleave(num_frames, 0)
        self.scheduler.set_timesteps(num_inference_steps, device=self.device)
        latents = self.prepare_latents(
            1, 4, num_frames, height, width, text.dtype, self.device, generator, latents
        )
        for t in self.progress_bar(self.scheduler.timesteps):
            latents = self.advance(self.scheduler.scale_model_input(latents, t), latents, t, text, generator)
            text *= 0.9
        return AnimateDiffPipelineOutput(frames=latents)

    def advance(self, scaled, latents, t, text, generator):
        shift = 0.1 if t < 600 else 0
        first, second = self.unet(torch.cat([scaled, scaled + shift]), float(t), text).sample.chunk(2)
        return self.scheduler.step(2 * first - second, t, latents, generator=generator).prev_sample


@captured
def test_a_subclass_with_a_loop_of_its_own(path):
    assert_matches_reference(animatediff(OwnLoop, scheduler=scheduler(EulerAncestralDiscreteScheduler)), path)


def test_the_model_is_reread_before_anything_waits_for_the_previous_step(monkeypatch):
    class Repeating(OwnLoop):
        def advance(self, scaled, latents, t, text, generator):
            return self.scheduler.step(self.unet(torch.cat([scaled] * 2), t, text).sample[1:], t, latents)[0]

    def logged(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(name) or original(*args))

    pipes, events = [fp.enable(animatediff(kind), iterations=0, **FASTEST) for kind in (None, Repeating)], []
    logged(FusedModel, "refresh")
    logged(torch.Tensor, "equal")
    run(pipes[0], callback_on_step_end=lambda pipe, index, timestep, tensors: tensors)
    assert events == ["refresh"] * 4
    events.clear()
    run(pipes[1])
    assert events == ["equal", "refresh"] + ["refresh", "equal"] * 3


def test_a_subclass_that_makes_its_own_noise_is_refused():
    class OwnNoise(AnimateDiffPipeline):
        def __call__(self, prompt, **_):
            return self.unet(noise(1, 4, 4, 8, 8), 1, noise(4, 8, WIDTH))

    with pytest.raises(fp.UnsupportedError, match=r"self\.prepare_latents"):
        run(fp.enable(animatediff(OwnNoise)))


def test_methods_replaced_on_the_instance_still_run():
    pipes = [animatediff(), animatediff()]
    for pipe in pipes:
        pipe.decode_latents = lambda latents, _: latents[:, :3] / 50
        pipe.encode_prompt = lambda *args, **kwargs: (noise(1, 8, WIDTH), noise(1, 8, WIDTH, seed=1))
    assert_close(
        run(fp.enable(pipes[0], **FASTEST), output_type="pt"), run_reference(pipes[1], output_type="pt")
    )

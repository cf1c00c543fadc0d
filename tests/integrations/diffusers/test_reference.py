"""The oracle itself, against Algorithm 1 written out on a pipeline's parts."""

import pytest
import torch

import freqprior_fast as fp
from freqprior_fast import reference
from tests.support.paths import assert_close
from tests.support.pipelines import animatediff, noise, run, run_reference, seeded


@torch.no_grad()
def test_generate_is_algorithm_1():
    pipe, generator = animatediff(), seeded()
    ddim, device = pipe.scheduler, pipe.device
    positive, negative = (each.expand(4, -1, -1) for each in pipe.encode_prompt("a cat", device, 1, True))
    ddim.set_timesteps(4)

    def sample(z, timesteps):
        for t in timesteps:
            plain, prompted = (pipe.unet(z, t, text).sample for text in (negative, positive))
            z = ddim.step(plain + 7.5 * (prompted - plain), t, z).prev_sample
        return z

    z = epsilon = torch.randn(1, 4, 4, 8, 8, generator=generator).to(device)
    for _ in range(2):
        z = reference.renoise(sample(z, [751, 501]), epsilon, *ddim.alphas_cumprod[[251, 999]].tolist())
        draws = torch.randn(1, 4, 4, 4, 8, 8, generator=generator).to(device)
        z = reference.refine(z, reference.low_pass_mask(z.shape, fp.LowPass()), 0.8, *draws.unbind(1))
    assert_close(run_reference(pipe), sample(z, [751, 501, 251, 1]))


def test_it_decodes_once_and_leaves_the_pipeline_plain():
    pipe, decoded = animatediff(), []
    latents = noise(1, 4, 4, 8, 8)
    plain = run(pipe, latents=latents)
    pipe.vae.decoder.register_forward_hook(lambda *_: decoded.append(None))
    run_reference(pipe, output_type="pt")
    assert len(decoded) == 1
    assert run(pipe, latents=latents).equal(plain)


def test_it_has_no_short_search():
    with pytest.raises(ValueError, match="search_steps is 6"):
        run_reference(animatediff(), {"search_steps": 6})

"""The fused ControlNets against diffusers' own, with every parameter perturbed."""

import copy

import pytest
import torch
from diffusers import MultiControlNetModel, SparseControlNetModel
from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0, PAGIdentitySelfAttnProcessor2_0

from freqprior_fast import UnsupportedError
from freqprior_fast.accuracy import distance
from freqprior_fast.denoisers.controlnet import FusedControlNet
from tests.support import DEVICE, perturb
from tests.support.pipelines import WIDTH, controlnet, noise
from tests.support.unets import TIMESTEP


def make(dtype=torch.float64, *args, **config):
    return torch.nn.Module.to(controlnet(*args, **config), DEVICE, dtype)


def draw(dtype=torch.float64, size=(5, 4), copies=2):
    """Latents, a prompt for each frame and conditioning frames, for `copies` of three frames."""
    sample, frames = noise(3, 4, *size), noise(3, 3, 2 * size[0], 2 * size[1], seed=1)
    inputs = torch.cat([sample] * copies), noise(3 * copies, 5, WIDTH, seed=2), torch.cat([frames] * copies)
    return [each.to(dtype) for each in inputs]


@torch.no_grad()
def stock(module, sample, text, frames, scale=1.0, **options):
    skips, middle = module(sample, TIMESTEP, text, frames, scale, return_dict=False, **options)
    return [*skips, middle]


def fused(module, sample, text, frames, scales=(1.0,), guess_mode=False, copies=2, mask=None, kernels=False):
    control = FusedControlNet(module, kernels=kernels).bind(text, frames, mask, copies)
    return control(sample, TIMESTEP, scales, guess_mode)


def worst(got, want):
    return max(distance(*pair) for pair in zip(got, want, strict=True))


@pytest.mark.parametrize(
    "config",
    [{}, {"global_pool_conditions": True}, {"controlnet_conditioning_channel_order": "bgr"}],
    ids=str,
)
@pytest.mark.parametrize("scale", [1.0, 0.4, 0.0])
@pytest.mark.parametrize("copies", [1, 2])
def test_a_controlnet(config, scale, copies):
    module, (sample, text, frames) = make(**config), draw(copies=copies)
    want = stock(module, sample, text, frames, scale)
    assert all(each.any() == bool(scale) for each in want)
    assert worst(fused(module, sample, text, [frames], [scale], copies=copies), want) < 1e-10


@pytest.mark.parametrize("pooled", [False, True])
def test_guess_mode(pooled):
    module, (sample, text, frames) = make(torch.float32, global_pool_conditions=pooled), draw(torch.float32)
    want = stock(module, sample, text, frames, 0.7, guess_mode=True)
    assert worst(fused(module, sample, text, [frames], [0.7], guess_mode=True), want) < 1e-5


@pytest.mark.parametrize("scales", [[1.0, 0.5], [0.0, 0.5], [0.0, 0.0]])
def test_two_controlnets(scales):
    module = MultiControlNetModel([make(), perturb(make(), seed=1)])
    sample, text, frames = draw()
    frames = [frames, -frames]
    assert (
        worst(fused(module, sample, text, frames, scales), stock(module, sample, text, frames, scales))
        < 1e-10
    )


@pytest.mark.parametrize("simplified", [False, True])
@pytest.mark.parametrize("hints", [1, 2])
def test_sparsectrl(simplified, hints):
    module = make(torch.float64, SparseControlNetModel, use_simplified_condition_embedding=simplified)
    channels, size = (4, (5, 4)) if simplified else (3, (10, 8))
    sample, text = noise(2, 4, 3, 5, 4).double(), noise(6, 5, WIDTH).double()
    frames, mask = noise(hints, channels + 1, 3, *size).double().split(channels, 1)
    want = stock(module, sample, text, frames, 0.8, conditioning_mask=mask)
    assert worst(fused(module, sample, text, [frames], [0.8], copies=1, mask=mask), want) < 1e-10


def test_the_kernels():
    module, (sample, text, frames) = make(torch.float32), draw(torch.float32, (2, 2))
    assert (
        worst(fused(module, sample, text, [frames], kernels=True), stock(module, sample, text, frames)) < 1e-5
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_close_to_float32_as_stock(dtype):
    module, (sample, text, frames) = make(dtype), draw(dtype, (8, 8))
    want = stock(copy.deepcopy(module).float(), sample.float(), text.float(), frames.float())
    ours = fused(module, sample, text, [frames], kernels=DEVICE.type == "cuda")
    assert worst(ours, want) <= 2 * worst(stock(module, sample, text, frames), want)


@pytest.mark.parametrize(
    ("config", "reason"), [({"num_class_embeds": 3}, "class_embedding"), ({"act_fn": "mish"}, "Mish")]
)
def test_what_is_not_modelled_is_refused(config, reason):
    sample, text, frames = draw()
    with pytest.raises(UnsupportedError, match=reason):
        fused(make(**config), sample, text, [frames])


@pytest.mark.parametrize(
    ("name", "processor"),
    [("attn2", IPAdapterAttnProcessor2_0(WIDTH, WIDTH)), ("attn1", PAGIdentitySelfAttnProcessor2_0())],
)
def test_processors_that_only_a_unet_is_fed_for_are_refused(name, processor):
    module, (sample, text, frames) = make(torch.float32), draw(torch.float32)
    getattr(module.mid_block.attentions[0].transformer_blocks[0], name).set_processor(processor)
    with pytest.raises(UnsupportedError, match="processors"):
        fused(torch.nn.Module.to(module, DEVICE), sample, text, [frames])

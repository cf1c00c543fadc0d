import pytest
import torch
from diffusers.utils.torch_utils import randn_tensor

from freqprior_fast.prior.noise import randn
from tests.support import DEVICE


@pytest.mark.parametrize("source", sorted({"cpu", DEVICE.type}))
@pytest.mark.parametrize("seeds", [5, [5], [5, 6, 7]], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_draws_as_diffusers_does(source, seeds, dtype):
    def make(seed):
        return [*map(make, seed)] if isinstance(seed, list) else torch.Generator(source).manual_seed(seed)

    shape = (3, 4, 2, 5)
    assert randn(shape, make(seeds), DEVICE, dtype).equal(randn_tensor(shape, make(seeds), DEVICE, dtype))

"""What only a GPU can show: streams, graphs, devices and real sizes."""

import gc

import pytest
import torch

import freqprior_fast as fp
from freqprior_fast.accuracy import distance
from freqprior_fast.prior import plans
from tests.support.refinement import expected, inputs

pytestmark = pytest.mark.gpu
SHAPE = (1, 4, 16, 40, 40)


class TestEveryPath:
    @pytest.mark.parametrize(
        "shape",
        [
            (1, 4, 16, 64, 64),
            (2, 4, 16, 32, 32),
            (1, 4, 24, 48, 84),
            (1, 2, 17, 128, 131),
            (70000, 1, 2, 2, 3),
        ],
    )
    def test_real_sizes(self, backend, shape):
        z_noise, noise = inputs(shape)
        got = fp.refine(z_noise, noise=noise, backend=backend)
        assert distance(got, expected(z_noise, noise, fp.LowPass())) < 1e-5

    def test_offsets_past_32_bits(self, backend):
        if torch.cuda.mem_get_info()[0] < 10 * 2**30:
            pytest.skip("needs 10 GiB of free memory")
        z_noise, (eta1, *others) = inputs((2, *SHAPE[1:]))
        far = torch.empty_strided(eta1.shape, (2**31 + 16, *eta1.stride()[1:]), device="cuda").copy_(eta1)
        got = fp.refine(z_noise, noise=(far, *others), backend=backend)
        assert distance(got, expected(z_noise, (eta1, *others), fp.LowPass())) < 1e-5

    def test_runs_on_the_current_stream(self, backend):
        z_noise, noise = inputs(SHAPE)
        late = torch.zeros_like(z_noise)
        fp.refine(late, noise=noise, backend=backend)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            fp.refine(late, noise=noise, backend=backend)  # so that the next call finds its memory cached
            torch.cuda._sleep(50_000_000)
            late.copy_(z_noise)
            got = fp.refine(late, noise=noise, backend=backend)
        torch.cuda.synchronize()
        assert distance(got, expected(z_noise, noise, fp.LowPass())) < 1e-5

    def test_a_graph_outlives_the_cache(self, backend):
        z_noise, noise = inputs(SHAPE)
        fp.refine(z_noise, noise=noise, backend=backend)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got = fp.refine(z_noise, noise=noise, backend=backend)
        plans.clear()
        gc.collect()
        fp.refine(z_noise, noise=noise, low_pass=fp.LowPass("box"), backend=backend)  # reuses what was freed
        z_noise.neg_()
        graph.replay()
        assert distance(got, expected(z_noise, noise, fp.LowPass())) < 1e-5

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_runs_on_the_tensors_device(self, backend):
        z_noise, noise = inputs(SHAPE, device="cuda:1")
        got = fp.refine(z_noise, noise=noise, backend=backend)
        assert (got.device.index, torch.cuda.current_device()) == (1, 0)
        assert distance(got, expected(z_noise, noise, fp.LowPass())) < 1e-5


def test_a_first_call_under_capture_is_refused():
    z_noise, noise = inputs(SHAPE)
    plans.clear()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(fp.UnsupportedError, match="once before"):
        fp.refine(z_noise + 1, noise=noise)

import pytest

from benchmarks import rivals
from freqprior_fast.denoisers.vae import FusedDecoder
from freqprior_fast.errors import UnsupportedError
from tests.support.paths import BACKEND
from tests.support.pipelines import animatediff, run


def test_a_fallback_fails_the_benchmark_whatever_its_words(monkeypatch):
    def make_video():
        with rivals.ours(animatediff(), backend=BACKEND) as pipe:
            run(pipe, output_type="pt")

    def refuse(self):
        raise UnsupportedError("no backend would compile it")

    make_video()
    monkeypatch.setattr(FusedDecoder, "refresh", refuse)
    with pytest.raises(AssertionError, match="fused VAE decoder"):
        make_video()

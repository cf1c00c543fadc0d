"""Generate each case's videos through the public API, and turn their scores into rows of results."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from diffusers import AnimateDiffPipeline
from torch import Tensor

import freqprior_fast as fp
from benchmarks.demo.clips import FRAMES, prompt, spread_labels
from benchmarks.quality.cases import FULL_SEARCH, GAUSSIAN, SHORT_SEARCH, Case
from benchmarks.quality.scores import score
from benchmarks.quality.statistics import estimate
from freqprior_fast import demo
from freqprior_fast.accuracy import distance
from freqprior_fast.prior.masks import low_pass_mask


@dataclass(frozen=True)
class Outcome:
    videos: Tensor  # (N, F, 3, H, W)
    scores: dict[str, Tensor]  # each (N,)
    low_frequencies: Tensor | None  # of the prior, for the cases that are compared with the full search
    denoiser_calls: int


def low_frequencies(prior: Tensor) -> Tensor:
    """M ⊙ FFT(prior) for the default mask M, as real and imaginary parts."""
    axes = (-3, -2, -1)
    mask = low_pass_mask(fp.LowPass(), tuple(prior.shape[-3:]), prior.device, prior.dtype)
    return torch.view_as_real(mask * torch.fft.fftshift(torch.fft.fftn(prior, dim=axes), dim=axes))


def generate(pipe: AnimateDiffPipeline, case: Case, pairs: int, batch: int, path: dict[str, Any]) -> Outcome:
    """Pair i has seed i and a generator of its own, so its video does not depend on the batch."""
    labels = spread_labels(pairs)

    def arguments(seeds: range) -> dict[str, Any]:
        return demo.SETTINGS | {
            "prompt": [prompt(labels[seed]) for seed in seeds],
            "generator": [torch.Generator().manual_seed(seed) for seed in seeds],
            "num_inference_steps": case.steps,
        }

    batches = [range(pairs)[start : start + batch] for start in range(0, pairs, batch)]
    fp.enable(pipe, **case.options, **path)
    try:
        decoding = {"output_type": "pt", "decode_chunk_size": FRAMES * min(batch, 32)}
        videos = torch.cat([pipe(**arguments(seeds), **decoding).frames for seeds in batches])
        calls, low = fp.report(pipe).denoiser_calls, None
        if case in (GAUSSIAN, FULL_SEARCH) or case.table == SHORT_SEARCH:
            low = low_frequencies(torch.cat([fp.find_prior(pipe, **arguments(seeds)) for seeds in batches]))
    finally:
        fp.disable(pipe)
    return Outcome(videos, asdict(score(videos, torch.tensor(labels))), low, calls)


def distances(got: Tensor, want: Tensor) -> Tensor:
    return torch.tensor([distance(*pair) for pair in zip(got, want, strict=True)])


def measure(
    pipe: AnimateDiffPipeline, cases: Iterable[Case], *, pairs: int, batch: int, path: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """One row a case. `path` holds `fp.enable`'s denoiser, backend and cuda_graph."""
    gaussian, full = (generate(pipe, case, pairs, batch, path) for case in (GAUSSIAN, FULL_SEARCH))
    for case in cases:
        known = gaussian if case == GAUSSIAN else full if case == FULL_SEARCH else None
        outcome = known or generate(pipe, case, pairs, batch, path)
        row = asdict(case) | {
            "denoiser_calls": outcome.denoiser_calls,
            "scores": {name: estimate(values) for name, values in outcome.scores.items()},
            "minus_gaussian": {
                name: estimate(values - gaussian.scores[name]) for name, values in outcome.scores.items()
            },
        }
        if outcome.low_frequencies is not None and full.low_frequencies is not None:
            row["distance_to_full_search"] = {
                "video": estimate(distances(outcome.videos, full.videos)),
                "low_frequencies": estimate(distances(outcome.low_frequencies, full.low_frequencies)),
            }
        yield row

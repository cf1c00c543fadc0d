"""A loaded pipeline as a function from a prompt and a seed to frames."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy import ndarray

import freqprior_fast as fp
from freqprior_fast.cli.video import side_by_side
from freqprior_fast.config import Options


class Renderer:
    def __init__(
        self,
        pipe: Any,
        device: torch.device,
        sampling: Mapping[str, Any],
        priors: Sequence[Options],
        *,
        labelled: bool,
    ) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # or every worker would also open a context on the first GPU
        self._pipe, self._sampling, self._priors, self._labelled = pipe.to(device), sampling, priors, labelled
        self._enabled: Options | None = None
        self.summary = ""  # what the last video ran on

    def render(self, prompt: str, seed: int) -> ndarray:
        """(F, H, W, 3) uint8."""
        videos: dict[str, ndarray] = {p.method: self._generate(prompt, seed, p) for p in self._priors}
        self.summary = f"{self._priors[-1].method}: {fp.report(self._pipe)}"
        return side_by_side(videos) if self._labelled else videos[self._priors[0].method]

    def _generate(self, prompt: str, seed: int, prior: Options) -> ndarray:
        if prior is not self._enabled:
            fp.enable(self._pipe, **vars(prior))
            self._enabled = prior
        generator = torch.Generator().manual_seed(seed)  # on the CPU, so every device gets the same noise
        try:
            video = self._pipe(prompt, generator=generator, output_type="pt", **self._sampling).frames[0]
        except torch.OutOfMemoryError as error:
            raise fp.UnsupportedError("out of GPU memory; lower --frames, --height or --width") from error
        if not video.isfinite().all():
            remedy = "check the weights" if video.dtype == torch.float32 else "try --dtype float32"
            raise fp.UnsupportedError(f"the model's output for {prompt!r} is not finite; {remedy}")
        # Converted on the device, which is quicker and leaves a byte a value to copy.
        return (video.float() * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()

"""Plain image measurements of a clip of one shape on a flat background. Nothing here is learned."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.demo.clips import SHAPES, SIZE, Studio, coverage

MIN_CONTRAST = 0.3  # distance in RGB from the background, that some pixel of a figure must pass
MAX_COLOUR_ERROR = 0.25  # distance in RGB; under half of that between any two colours
MIN_OVERLAP = 0.85  # an exact square overlaps the circle of its area by 0.83
MIN_SPEED = 1.0  # pixels a frame


@dataclass(frozen=True)
class Scores:
    """One figure a clip, each (N,)."""

    colour: Tensor  # share of frames whose figure has the prompt's colour
    shape: Tensor  # share of frames whose figure has the prompt's shape
    direction: Tensor  # 1 if the figure travels within 45° of the prompt's direction
    # These three do not saturate where every clip passes the tests above.
    colour_error: Tensor  # distance in RGB from the prompt's colour
    overlap: Tensor  # intersection over union with the prompt's shape
    heading_error: Tensor  # angle between the travel and the prompt's direction, in degrees; 90 for none
    consistency: Tensor  # cosine of neighbouring frames, once the figure's travel is undone
    motion: Tensor  # speed of the straight line fitted to the figure's path, in pixels a frame
    jitter: Tensor  # root mean square distance of the path from that line, in pixels


def centroid(mask: Tensor) -> Tensor:
    """(N, F, H, W) → (N, F, 2), as (x, y). An empty frame gives the middle of the picture."""
    offsets = torch.arange(SIZE, device=mask.device) + 0.5 - SIZE / 2
    moments = torch.stack([(mask.sum(-2) * offsets).sum(-1), (mask.sum(-1) * offsets).sum(-1)], dim=-1)
    return SIZE / 2 + moments / mask.sum((-2, -1)).clamp(min=1)[..., None]


def overlaps(mask: Tensor, centre: Tensor) -> Tensor:
    """(N, F, shapes): intersection over union with each exact shape of the same centre and area."""
    masks, centres = mask.flatten(0, 1), centre.flatten(0, 1)[:, None]
    results = []
    for index in range(len(SHAPES)):
        shape = torch.full((len(masks),), index, device=mask.device)
        unit_area = (
            coverage(shape[:1], mask.new_full((1, 1, 2), SIZE / 2), mask.new_full((1,), 20)).sum() / 400
        )
        exact = coverage(shape, centres, (masks.sum((1, 2)) / unit_area).sqrt())[:, 0]
        union = torch.maximum(masks, exact).sum((1, 2)).clamp(min=1)
        results.append(torch.minimum(masks, exact).sum((1, 2)) / union)
    return torch.stack(results, dim=-1).unflatten(0, mask.shape[:2])


def consistency(figure: Tensor, centre: Tensor) -> Tensor:
    """The mean cosine between each frame of `figure` and the next, with the centres laid on each other."""
    shift = 2 * (centre[:, 1:] - centre[:, :-1]).flatten(0, 1) / SIZE
    before, after = figure[:, :-1].flatten(0, 1), figure[:, 1:].flatten(0, 1)
    identity = torch.eye(2, device=figure.device).expand(len(shift), 2, 2)
    grid = functional.affine_grid(torch.cat([identity, shift[..., None]], 2), list(after.shape), False)
    moved_back = functional.grid_sample(after, grid, align_corners=False)
    return (
        functional.cosine_similarity(before.flatten(1), moved_back.flatten(1)).view(len(figure), -1).mean(1)
    )


def score(videos: Tensor, labels: Tensor) -> Scores:
    """Measure `videos`, (N, F, 3, SIZE, SIZE) in [0, 1], against the subjects that were asked for."""
    videos, labels, studio = videos.float(), labels.to(videos.device), Studio().to(videos.device)
    figure = videos - videos.flatten(3).median(-1).values[..., None, None]
    contrast = figure.square().sum(2).sqrt()
    peak = contrast.amax((2, 3), keepdim=True)
    # The ramp ignores grain at both ends, yet keeps the outline's place to a fraction of a pixel.
    mask = ((contrast / peak.clamp(min=MIN_CONTRAST) - 0.15) / 0.7).clamp(0, 1) * (peak > MIN_CONTRAST)
    centre = centroid(mask)

    inside = (mask == 1)[:, :, None]
    colour = (videos * inside).sum((3, 4)) / inside.sum((3, 4)).clamp(min=1)
    colour_error = (colour - studio.colour[labels, None]).norm(dim=-1)

    fits = overlaps(mask, centre)
    overlap, likeliest = fits.max(-1)
    right_shape = (likeliest == studio.shape[labels, None]) & (overlap > MIN_OVERLAP)

    time = (torch.arange(videos.shape[1], device=videos.device) - (videos.shape[1] - 1) / 2)[:, None]
    path = centre - centre.mean(1, keepdim=True)
    velocity = (time * path).sum(1) / time.square().sum()
    speed, along = velocity.norm(dim=-1), (velocity * studio.heading[labels]).sum(-1)
    always_there = inside.flatten(2).any(2).all(1)

    return Scores(
        colour=(colour_error < MAX_COLOUR_ERROR).float().mean(1),
        shape=right_shape.float().mean(1),
        direction=(always_there & (speed > MIN_SPEED) & (along > 0.5**0.5 * speed)).float(),
        colour_error=colour_error.mean(1),
        overlap=fits.mean(1).gather(1, studio.shape[labels, None])[:, 0],
        heading_error=(along / speed.clamp(min=1e-2)).clamp(-1, 1).acos().rad2deg(),
        consistency=consistency(figure, centre),
        motion=speed,
        jitter=(path - time * velocity[:, None]).square().sum(-1).mean(1).sqrt(),
    )

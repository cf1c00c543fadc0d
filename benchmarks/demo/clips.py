"""Clips of one coloured shape moving in a straight line, drawn with tensor ops on any device."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from freqprior_fast.demo import SETTINGS

COLOURS = {
    "red": (0.95, 0.15, 0.15),
    "green": (0.15, 0.85, 0.2),
    "blue": (0.15, 0.35, 1.0),
    "yellow": (1.0, 0.9, 0.1),
    "purple": (0.75, 0.2, 0.95),
    "white": (0.95, 0.95, 0.95),
}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"right": (1.0, 0.0), "left": (-1.0, 0.0), "up": (0.0, -1.0), "down": (0.0, 1.0)}  # (x, y)
BACKGROUND = (0.08, 0.08, 0.1)

# A label is an index into this list.
SUBJECTS = list(product(COLOURS, SHAPES, DIRECTIONS))

FRAMES, SIZE = SETTINGS["num_frames"], SETTINGS["height"]
CELL = 8  # pixels to a latent, along each side
RADIUS = (9.0, 12.0)  # pixels
SPEED = (2.5, 4.5)  # pixels a frame, along the named direction
DRIFT = 0.2  # the largest sideways speed, as a share of that
REACH = 1.3  # no shape extends further from its centre than this many radii


def prompt(label: int) -> str:
    return "a {} {} moving {}".format(*SUBJECTS[label])


def spread_labels(count: int) -> list[int]:
    """Every subject in turn. The stride is prime to their number, so even a few vary in every word."""
    return [17 * index % len(SUBJECTS) for index in range(count)]


def coverage(shape: Tensor, centre: Tensor, radius: Tensor) -> Tensor:
    """The share of each pixel that a shape covers: (B,), (B, F, 2), (B,) → (B, F, SIZE, SIZE)."""
    pixels = torch.arange(SIZE, device=centre.device) + 0.5
    x = (pixels - centre[..., 0, None]).abs()[..., None, :]
    y = (pixels - centre[..., 1, None])[..., :, None]
    shape, radius = shape[:, None, None, None], radius[:, None, None, None]
    circle = torch.hypot(x, y) - radius
    square = torch.maximum(x, y.abs()) - 0.9 * radius
    triangle = torch.maximum(y, 0.75**0.5 * x - 0.5 * y) - REACH / 2 * radius
    distance = torch.where(shape == 0, circle, torch.where(shape == 1, square, triangle))
    return (0.5 - distance).clamp(0, 1)


@dataclass(frozen=True)
class Clips:
    labels: Tensor  # (B,)
    centre: Tensor  # (B, F, 2), in pixels
    coverage: Tensor  # (B, F, H, W)


class Studio(nn.Module):
    """Draws clips. The tables are buffers, so a draw copies nothing from the host and can be captured."""

    def __init__(self) -> None:
        super().__init__()
        self.colour = nn.Buffer(torch.tensor([COLOURS[colour] for colour, _, _ in SUBJECTS]))
        self.shape = nn.Buffer(torch.tensor([SHAPES.index(shape) for _, shape, _ in SUBJECTS]))
        self.heading = nn.Buffer(torch.tensor([DIRECTIONS[direction] for _, _, direction in SUBJECTS]))
        self.background = nn.Buffer(torch.tensor(BACKGROUND))
        shape_code = torch.tensor([0.0, 1.5, -1.5])[self.shape, None]
        self.code = nn.Buffer(torch.cat([2 * self.colour - 1, shape_code], dim=1))

    def draw(self, labels: Tensor, frames: int = FRAMES, generator: torch.Generator | None = None) -> Clips:
        """One clip a label, with a random size, speed and place, wholly inside the picture."""
        u = torch.rand(len(labels), 5, device=labels.device, generator=generator)
        radius = RADIUS[0] + (RADIUS[1] - RADIUS[0]) * u[:, 0]
        speed = SPEED[0] + (SPEED[1] - SPEED[0]) * u[:, 1:2]
        heading = self.heading[labels]
        velocity = speed * (heading + DRIFT * (2 * u[:, 2:3] - 1) * heading.flip(1))
        room = SIZE - 2 * REACH * radius[:, None] - (frames - 1) * velocity.abs()
        middle = SIZE / 2 + room * (u[:, 3:] - 0.5)
        time = torch.arange(frames, device=labels.device) - (frames - 1) / 2
        centre = middle[:, None] + time[:, None] * velocity[:, None]
        return Clips(labels, centre, coverage(self.shape[labels], centre, radius))

    def pixels(self, clips: Clips) -> Tensor:
        """(B, F, 3, H, W) in [0, 1]."""
        colour = self.colour[clips.labels][:, None, :, None, None]
        background = self.background[:, None, None]
        return background + clips.coverage[:, :, None] * (colour - background)

    def latents(self, clips: Clips) -> Tensor:
        """(B, F, 4, H/8, W/8): each cell's coverage, times three numbers for colour and one for shape.

        The VAE is taught this code instead of finding its own. The UNet then trains with no encoder
        in its loop, and more training of either leaves the other valid.
        """
        cells = functional.avg_pool2d(clips.coverage, CELL)
        return cells[:, :, None] * self.code[clips.labels][:, None, :, None, None]

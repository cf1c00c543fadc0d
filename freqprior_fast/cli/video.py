"""Frames, as (F, H, W, 3) uint8 arrays, into the bytes of a video file."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING

from freqprior_fast.errors import UnsupportedError

if TYPE_CHECKING:
    from numpy import ndarray

# The default of swscale's RGB conversion is BT.601. Untagged, a player guesses and shifts the colours.
X264 = {"crf": "18", "preset": "veryfast", "colorspace": "smpte170m", "color_range": "tv"}
LABEL_HEIGHT = 24
MIN_PANEL_WIDTH = 128  # room for a label
GUTTER = 4


def encode_mp4(frames: ndarray, fps: int) -> bytes:
    """H.264 in 4:2:0, which browsers play. That needs even sides, so an odd one repeats its last pixel."""
    import av
    import numpy as np

    frames = np.pad(frames, [(0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0)], "edge")
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=fps, options=X264)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        # The bytes depend on the number of threads, so it may not follow the machine.
        stream.codec_context.thread_type = "FRAME"
        stream.codec_context.thread_count = 4
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def encode_gif(frames: ndarray, fps: int) -> bytes:
    """A looping GIF. Pillow's default palette search would take longer than generating the video."""
    from PIL import Image

    first, *rest = (Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    # GIF counts in hundredths of a second, and browsers slow a delay under two of them down to ten.
    delay = 10 * max(2, round(100 / fps))
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=delay, loop=0)
    return file.getvalue()


ENCODERS: dict[str, Callable[[ndarray, int], bytes]] = {"mp4": encode_mp4, "gif": encode_gif}


def check_encoder(extension: str) -> None:
    if extension == "mp4" and find_spec("av") is None:
        raise UnsupportedError("writing MP4 needs PyAV; run `pip install av`, or write a .gif")


def side_by_side(videos: Mapping[str, ndarray]) -> ndarray:
    """One row of videos of the same shape, each under its name. Tiny ones are enlarged by a whole factor."""
    import numpy as np
    from PIL import Image, ImageDraw

    panels = []
    for name, frames in videos.items():
        zoom = -(-MIN_PANEL_WIDTH // frames.shape[2])
        frames = frames.repeat(zoom, axis=1).repeat(zoom, axis=2)
        label = Image.new("RGB", (frames.shape[2], LABEL_HEIGHT), "white")
        ImageDraw.Draw(label).text(
            (label.width / 2, LABEL_HEIGHT / 2), name, "black", anchor="mm", font_size=15
        )
        labels = np.broadcast_to(np.asarray(label), (len(frames), LABEL_HEIGHT, label.width, 3))
        panel = np.concatenate([labels, frames], axis=1)
        panels += [panel, np.full_like(panel[:, :, :GUTTER], 255)]
    return np.concatenate(panels[:-1], axis=2)

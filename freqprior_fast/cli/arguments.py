"""The commands' options. Those that the library has keep its names, its defaults and its checks."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ArgumentGroup
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from freqprior_fast.cli.models import SCHEDULERS
from freqprior_fast.cli.video import ENCODERS
from freqprior_fast.config import Backend, DenoiserChoice, LowPass, MaskKind, Method, Options

SEEDS = 2**32  # torch's CPU generator ignores the bits above these


def _number(kind: type, wanted: str, accepts: Callable[[float], bool]) -> Callable[[str], float]:
    def number(text: str) -> float:
        try:
            if accepts(value := kind(text)):
                return value
        except ValueError:
            pass
        raise ArgumentTypeError(f"got {text!r}; pass {wanted}")

    return number


_count = _number(int, "an integer of at least 1", lambda n: n >= 1)
_pixels = _number(int, "a positive multiple of 8", lambda n: n > 0 and n % 8 == 0)
_seed = _number(int, f"an integer from 0 to {SEEDS - 1}", lambda n: 0 <= n < SEEDS)
_fps = _number(int, "an integer from 1 to 120", lambda n: 1 <= n <= 120)
_scale = _number(float, "a finite number of at least 0", lambda x: 0 <= x < math.inf)
_fraction = _number(float, "a number from 0 to 1", lambda x: 0 <= x <= 1)


def low_pass_of(args: Namespace, kind: MaskKind) -> LowPass:
    return LowPass(kind, args.spatial, args.temporal, args.order)


def _add_number(group: _ArgumentGroup, flag: str, default: float, meaning: str) -> None:
    metavar = "N" if isinstance(default, int) else "X"
    group.add_argument(
        flag, type=type(default), default=default, metavar=metavar, help=f"{meaning} (default: {default})"
    )


def _add_prior_shape(group: _ArgumentGroup) -> None:
    _add_number(group, "--spatial", LowPass.spatial, "the filter's spatial cut-off, as a share of Nyquist")
    _add_number(group, "--temporal", LowPass.temporal, "its temporal cut-off")
    _add_number(group, "--order", LowPass.order, "its order, if Butterworth")
    _add_number(group, "--ratio", Options.ratio, "FreqPrior's cos(theta), from 0 to 1")
    _add_number(group, "--alpha", Options.alpha, "the frame correlation of the mixed and progressive priors")


def _add_videos(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", metavar="PROMPT", help="what the video shows")
    source.add_argument("--prompts", type=Path, metavar="FILE", help="a text file with one prompt a line")

    add = parser.add_argument_group("output").add_argument
    add(
        "-o",
        "--output",
        type=Path,
        metavar="PATH",
        help="an .mp4 or .gif file (default: named after the prompt); for many videos, a folder "
        "(default: videos), which a second run resumes",
    )
    add("--format", choices=list(ENCODERS), help="where --output does not say (default: mp4)")
    add("--fps", type=_fps, default=8, metavar="N", help="frames a second (default: 8)")
    add("--videos-per-prompt", type=_count, metavar="N", help="(default: 1, or 5 with --vbench)")
    add("--vbench", action="store_true", help="name the files PROMPT-INDEX.mp4, in a folder of nothing else")
    add("--compare", action="store_true", help="show the priors side by side, from one seed")
    add("--dry-run", action="store_true", help="list each video's file, seed and prompt, and stop")


def _add_model(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        default="animatediff",
        help="animatediff (default), modelscope, demo (no download), a hub id or a diffusers folder",
    )
    add("--motion-adapter", metavar="MODEL", help="for a Stable Diffusion 1.x base (default: the paper's)")
    add("--variant", metavar="NAME", help="which of the model's weight files to read, such as fp16")
    add("--device", help="such as cpu, mps or cuda:1 (default: a GPU if there is one)")
    add("--dtype", choices=["float16", "bfloat16", "float32"], help="(default: float16, or float32 on a CPU)")

    add = parser.add_argument_group("sampling (default: the paper's settings for the model)").add_argument
    add("--seed", type=_seed, default=0, metavar="N", help="(default: 0)")
    add("--negative-prompt", metavar="TEXT")
    add("--frames", "--num-frames", dest="num_frames", type=_count, metavar="N")
    add("--height", type=_pixels, metavar="PIXELS")
    add("--width", type=_pixels, metavar="PIXELS")
    add("--steps", "--num-inference-steps", dest="num_inference_steps", type=_count, metavar="N")
    add("--guidance", "--guidance-scale", dest="guidance_scale", type=_scale, metavar="X")
    add("--scheduler", choices=list(SCHEDULERS))
    add("--eta", type=_fraction, default=0.0, metavar="X", help="DDIM's share of fresh noise (default: 0)")


def _add_prior(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("prior")
    add = group.add_argument
    add(
        "--method",
        metavar="NAME",
        help=f"one of {', '.join(get_args(Method))} (default: {Options.method}); "
        "with --compare, several joined by commas (default: all)",
    )
    _add_number(group, "--iterations", Options.iterations, "refinements; 0 gives the plain video")
    _add_number(group, "--mid-timestep", Options.mid_timestep, "where a search pass stops; 0 is a full pass")
    add("--search-steps", type=_count, metavar="N", help="a cheaper, approximate search of N calls a pass")
    add("--low-pass", choices=get_args(MaskKind), default=LowPass.kind, help="(default: %(default)s)")
    _add_prior_shape(group)
    _add_number(group, "--sigma", Options.sigma, "the noise scale of the gaussian prior")

    add = parser.add_argument_group("path (default: auto, the fastest that is right)").add_argument
    add("--denoiser", choices=get_args(DenoiserChoice), default="auto")
    add("--backend", choices=get_args(Backend), default="auto")
    add("--cuda-graph", choices=["auto", "on", "off"], default="auto")


def _add_covariance(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("what to compute (default: the paper's Table 1)")
    add = group.add_argument
    add("--shape", type=_count, nargs=3, action="append", metavar=("F", "H", "W"), help="of the latent")
    add("--low-pass", choices=get_args(MaskKind), action="append", help="this and --shape may be repeated")
    _add_prior_shape(group)
    add("--plot", type=Path, metavar="FILE", help="draw each prior's power by frequency: .png, .svg or .pdf")


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="freqprior-fast",
        description="FreqPrior for video diffusion models, on fused kernels and CUDA graphs.",
        epilog='Try: freqprior-fast generate "a red circle moving right" --model demo',
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, usage: str | None = None) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, usage=usage)

    generate = command("generate", "Make videos from text.", "%(prog)s (PROMPT | --prompts FILE) [options]")
    _add_videos(generate)
    _add_model(generate)
    _add_prior(generate)
    command("doctor", "Show which paths work here, and check each against the reference.")
    _add_covariance(command("covariance", "Show how far each prior is from Gaussian noise."))
    return parser

"""`freqprior-fast generate`: check all that can be checked, load the model once, and make the videos."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from tqdm import tqdm

from freqprior_fast.cli import models
from freqprior_fast.cli.arguments import low_pass_of
from freqprior_fast.cli.files import check_writable, write_atomically
from freqprior_fast.cli.folder import Folder
from freqprior_fast.cli.jobs import Job, Worker, clean, plan, read_prompts, unused_name
from freqprior_fast.cli.video import ENCODERS, check_encoder
from freqprior_fast.config import Method, Options

if TYPE_CHECKING:
    from numpy import ndarray

    from freqprior_fast.cli.renderer import Renderer

COMPARED = ("gaussian", "mixed", "progressive", "freeinit", "freqprior")  # in the order of the paper's tables
PRIOR_OPTIONS = ("iterations", "ratio", "mid_timestep", "search_steps", "sigma", "alpha")


def run(args: Namespace) -> int:
    priors, worker = _priors(args), Worker.from_environment()
    many = args.prompts is not None or args.videos_per_prompt is not None or args.vbench
    directory, jobs = _plan_folder(args) if many else _plan_file(args)
    mine, extension = worker.share(jobs), Path(jobs[0].name).suffix[1:].lower()
    if args.dry_run:
        for job in mine:
            print(directory / job.name, job.seed, job.prompt, sep="\t")
        return 0

    check_encoder(extension)
    folder = None
    if many:
        folder = Folder(directory, [job.name for job in jobs], vbench=args.vbench, rank=worker.rank)
        folder.prepare()
    else:
        check_writable(directory / jobs[0].name)

    device = models.pick_device(args.device, worker.local_rank)
    dtype = args.dtype or ("float32" if device.type == "cpu" else "float16")
    source = models.find(args.model, args.motion_adapter, args.variant)
    sampling = _sampling(args, source)
    settings = _settings(args, source, priors) | sampling | {"dtype": dtype, "format": extension}
    if folder:
        folder.check(settings)
        todo = [job for job in mine if not (directory / job.name).exists()]
        who = f"worker {worker.rank + 1} of {worker.count}: " if worker.count > 1 else ""
        _say(f"{who}{len(todo)} to make in {directory}, {len(mine) - len(todo)} already there")
        mine = todo
    if not mine:
        return 0

    import torch

    from freqprior_fast.cli.renderer import Renderer

    pipe = models.load(source, getattr(torch, dtype), args.scheduler)
    if folder:
        settings["model_fingerprint"] = models.fingerprint(pipe)
        folder.check(settings)
        pipe.set_progress_bar_config(leave=False, disable=worker.count > 1 or not sys.stderr.isatty())
    _say(f"{args.model} on {device} in {dtype}")

    def save(job: Job, frames: ndarray) -> None:
        data = ENCODERS[extension](frames, args.fps)
        if folder:
            folder.write(job.name, data, settings)
        else:
            write_atomically(directory / job.name, data)
        tqdm.write(str(directory / job.name))
        sys.stdout.flush()

    renderer = Renderer(pipe, device, sampling, priors, labelled=args.compare)
    with tqdm(total=len(mine), unit="video", disable=not many, position=worker.local_rank) as progress:
        _make(mine, renderer, save, progress)
    return 0


def _make(jobs: list[Job], renderer: Renderer, save: Callable[[Job, ndarray], None], progress: tqdm) -> None:
    """Save each video while the next is generated. An error or Ctrl-C still lets that one reach the disk."""
    saving: Future[None] | None = None
    with ThreadPoolExecutor(max_workers=1) as writer:
        for job in jobs:
            frames = renderer.render(job.prompt, job.seed)
            previous, saving = saving, writer.submit(save, job, frames)
            if previous is None:
                _say(renderer.summary)
            else:
                previous.result()
            progress.update()
    if saving is not None:
        saving.result()


def _say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def _priors(args: Namespace) -> list[Options]:
    """The options of each prior that a video shows: one, unless they are compared."""
    if args.method is None:
        methods: list[Any] = list(COMPARED) if args.compare else [Options.method]
    else:
        methods = list(dict.fromkeys(name.strip() for name in args.method.split(",")))
    shared = {name: getattr(args, name) for name in (*PRIOR_OPTIONS, "denoiser", "backend")}
    shared["low_pass"] = low_pass_of(args, args.low_pass)
    shared["cuda_graph"] = {"on": True, "off": False, "auto": "auto"}[args.cuda_graph]
    priors = [Options(method=method, **shared) for method in methods]

    if len(priors) > 1 and not args.compare:
        raise ValueError(f"--method is {args.method!r}; pass one of {get_args(Method)}, or add --compare")
    if args.compare and args.vbench:
        raise ValueError("VBench scores one prior at a time; drop --compare or --vbench")
    for name, users in {"sigma": ["gaussian"], "alpha": ["mixed", "progressive"]}.items():
        if getattr(args, name) != getattr(Options, name) and not set(users) & set(methods):
            raise ValueError(f"--{name} does nothing to {methods[0]}; pass --method {' or '.join(users)}")
    return priors


def _typed_prompt(args: Namespace) -> str:
    if not (prompt := clean(args.prompt)):
        raise ValueError("the prompt is empty; say what the video shows")
    return prompt


def _plan_file(args: Namespace) -> tuple[Path, list[Job]]:
    prompt = _typed_prompt(args)
    path = args.output or Path(unused_name(prompt, args.format or "mp4"))
    allowed = [f".{extension}" for extension in ([args.format] if args.format else ENCODERS)]
    if path.suffix.lower() not in allowed:
        raise ValueError(f"--output is {str(path)!r}; pass a file name that ends in {' or '.join(allowed)}")
    return path.parent, [Job(prompt, args.seed, path.name)]


def _plan_folder(args: Namespace) -> tuple[Path, list[Job]]:
    directory = args.output or Path("videos")
    if directory.suffix[1:].lower() in ENCODERS:
        raise ValueError(f"--output is {str(directory)!r}; for many videos pass a folder, and use --format")
    prompts = read_prompts(args.prompts) if args.prompts else [_typed_prompt(args)]
    each = args.videos_per_prompt or (5 if args.vbench else 1)
    return directory, plan(prompts, each, args.seed, args.format or "mp4", args.vbench)


def _sampling(args: Namespace, source: models.Source) -> dict[str, Any]:
    """The pipeline's own arguments."""
    names = ("num_frames", "height", "width", "num_inference_steps", "guidance_scale")
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    return {**source.sampling, **given, "negative_prompt": args.negative_prompt or None, "eta": args.eta}


def _settings(args: Namespace, source: models.Source, priors: list[Options]) -> dict[str, Any]:
    """What else decides a video. The device and the path change it by rounding only, and are left out."""
    return {
        "model": source.location,
        "motion_adapter": source.motion_adapter,
        "method": ",".join(prior.method for prior in priors),
        "low_pass": asdict(low_pass_of(args, args.low_pass)),
        **{name: getattr(args, name) for name in (*PRIOR_OPTIONS, "scheduler", "seed", "fps", "compare")},
    }

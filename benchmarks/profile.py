"""One warmed-up generation inside a profiler capture range. docs/profiling.md has the commands."""

import argparse
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import freqprior_fast as fp
from benchmarks import models, timing
from benchmarks.rivals import RIVALS, video
from freqprior_fast.sampling.trace import nvtx_range


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profile", description=__doc__)
    parser.add_argument("model", choices=[*models.FAMILIES, "demo"])
    parser.add_argument(
        "--checkpoint", help="a pipeline saved by save_pretrained, in place of random weights"
    )
    parser.add_argument("--steps", type=int, help="fewer steps than the paper's make a smaller profile")
    parser.add_argument("--reference", action="store_true", help="profile the reference implementation")
    parser.add_argument("--no-graph", action="store_true", help="launch each kernel from the host")
    parser.add_argument("--trace", type=Path, help="write a torch.profiler trace, and print the top kernels")
    options = parser.parse_args(argv)

    pipe, settings = models.load(options.model, options.checkpoint, timing.DEVICE, timing.DTYPE)
    settings |= {"num_inference_steps": options.steps} if options.steps else {}
    if options.reference:
        context = RIVALS["reference"](pipe)
    else:
        context = RIVALS["ours"](pipe, backend="auto", cuda_graph=timing.ON_GPU and not options.no_graph)
    with context as generate:
        video(generate, **settings)
        if options.trace:
            activity = ProfilerActivity.CUDA if timing.ON_GPU else ProfilerActivity.CPU
            with profile(activities={ProfilerActivity.CPU, activity}) as profiler:
                video(generate, **settings)
            profiler.export_chrome_trace(str(options.trace))
            column = "self_device_time_total" if timing.ON_GPU else "self_cpu_time_total"
            print(profiler.key_averages().table(sort_by=column, row_limit=25, max_name_column_width=70))
        else:
            with torch.cuda.profiler.profile() if timing.ON_GPU else nullcontext(), nvtx_range("video"):
                video(generate, **settings)
        if not options.reference:
            print(fp.report(pipe))


if __name__ == "__main__":
    main()

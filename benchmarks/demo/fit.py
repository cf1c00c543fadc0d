"""Minimise a loss until a deadline."""

import math
import time

import torch
from torch import Tensor, nn

from benchmarks.demo.losses import Loss

AVERAGE_OVER = 50  # steps, for the moving average of the weights
WARM_UP = 0.04  # the share of the time in which the learning rate rises


def learning_rate(progress: float) -> float:
    """The share of the peak rate: it rises, holds, and falls to zero over the last 60% of the time."""
    return max(0.0, min(0.01 + progress / WARM_UP, 1.0, (1 - progress) / 0.6))


def captured(step: Loss) -> Loss:
    """`step` as one CUDA graph. Random draws inside it are fresh on each replay."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # Adam's state and the libraries' workspaces must exist before the capture
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        value = step()

    def replay() -> Tensor:
        graph.replay()
        return value

    return replay


def fit(model: nn.Module, loss: Loss, *, peak_rate: float, deadline: float, graph: bool) -> int:
    """Train `model` until `time.monotonic()` passes `deadline`, and return the number of steps."""
    parameters = list(model.parameters())
    weights = [parameter.detach() for parameter in parameters]
    average = [weight.clone() for weight in weights]
    device = weights[0].device
    # A tensor, because a graph would keep a number's first value for ever.
    rate = torch.tensor(peak_rate * learning_rate(0), device=device)
    optimizer = torch.optim.Adam(parameters, lr=rate, betas=(0.9, 0.99), fused=True, capturable=graph)

    def eager() -> Tensor:
        value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        torch._foreach_lerp_(average, weights, 1 / AVERAGE_OVER)
        return value.detach()

    step = captured(eager) if graph else eager
    # Reading the loss waits for the GPU, which keeps the clock honest; doing so every step would idle it.
    burst = 8 if device.type == "cuda" else 1
    start, steps, tenths, recent = time.monotonic(), 0, 0, []
    while (now := time.monotonic()) < deadline:
        rate.fill_(peak_rate * learning_rate((now - start) / (deadline - start)))
        for _ in range(burst):
            value = step()
        steps += burst
        recent.append(value.item())
        if not math.isfinite(recent[-1]):
            raise FloatingPointError(f"the loss is {recent[-1]} at step {steps}; lower the learning rate")
        if (reached := int(10 * (time.monotonic() - start) / (deadline - start))) > tenths:
            print(f"{type(model).__name__}: step {steps}, loss {sum(recent) / len(recent):.5f}", flush=True)
            tenths, recent = reached, []

    # After a short run the average still holds much of the starting weights.
    if steps > 10 * AVERAGE_OVER:
        torch._foreach_copy_(weights, average)
    return steps

"""Guidance and one sampler update, with every coefficient read from a table on the device."""

import torch
from torch import Tensor

COLUMNS = ("clean_z", "clean_m", "clip", "next_clean", "next_z", "next_m", "sigma", "momentum", "guidance")


def ddim_step(
    latents: Tensor,
    output: Tensor,
    noise: Tensor,
    history: Tensor,
    table: Tensor,
    index: Tensor,
    *,
    kernels: bool,
) -> None:
    """Advance `latents` (z) in place by row `index` of `table`, whose columns are `COLUMNS`:

        m  = u + guidance·(c − u), for an `output` of [u, c]; otherwise `output` itself
        x0 = clamp(clean_z·z + clean_m·m, ±clip)
        z  ← next_clean·x0 + next_z·z + next_m·m + sigma·noise + momentum·(x0 − history)
        history ← x0

    `latents`, `noise` and `history` are contiguous (B, C, F, H, W); `output` has B or 2B samples and any
    strides; `index` is a (1,) int64 tensor. `noise`, `history` and the arithmetic have the table's dtype.
    """
    if kernels:
        from freqprior_fast.kernels.ddim_step import ddim_step as launch

        launch(latents, output, noise, history, table, index)
        return
    row = table.index_select(0, index)[0]
    clean_z, clean_m, clip, next_clean, next_z, next_m, sigma, momentum, guidance = row.unbind()
    z, m = latents.to(table.dtype), output.to(table.dtype)
    if len(m) != len(z):
        unconditional, conditional = m.chunk(2)
        m = unconditional + guidance * (conditional - unconditional)
    clean = torch.clamp(clean_z * z + clean_m * m, -clip, clip)
    z = next_clean * clean + next_z * z + next_m * m
    z += torch.where(sigma != 0, sigma * noise, 0)
    z += torch.where(momentum != 0, momentum * (clean - history), 0)
    history.copy_(clean)
    latents.copy_(z)

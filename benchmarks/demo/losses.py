"""What each part of the pipeline learns. A loss draws its own batch, on the pipeline's device."""

import random
from collections.abc import Callable

import torch
from diffusers import AnimateDiffPipeline
from torch import Tensor
from torch.nn.functional import l1_loss, mse_loss

from benchmarks.demo.captions import KEYWORDS, caption
from benchmarks.demo.clips import CELL, FRAMES, SIZE, SUBJECTS, Studio

Loss = Callable[[], Tensor]


def caption_tokens(pipe: AnimateDiffPipeline, each: int) -> Tensor:
    """Token ids, (subjects · each, tokens): `each` captions of the first subject, then of the next."""
    rng = random.Random(0)
    texts = [caption(label, rng) for label in range(len(SUBJECTS)) for _ in range(each)]
    tokens = pipe.tokenizer(texts, padding="max_length", truncation=True, return_tensors="np")
    return torch.from_numpy(tokens.input_ids).to(pipe.device)


def text_loss(pipe: AnimateDiffPipeline, batch: int) -> Loss:
    """At each token, one channel a keyword says whether that word has come yet."""
    tokens = caption_tokens(pipe, each=200)
    keywords = torch.tensor(pipe.tokenizer(" ".join(KEYWORDS)).input_ids[1:-1], device=pipe.device)

    def loss() -> Tensor:
        ids = tokens[torch.randint(len(tokens), (batch,), device=tokens.device)]
        seen = (ids[..., None] == keywords).cumsum(1) > 0
        return mse_loss(pipe.text_encoder(ids)[0][..., : len(keywords)], 2.0 * seen)

    return loss


def vae_loss(pipe: AnimateDiffPipeline, batch: int) -> Loss:
    """The encoder gives `Studio.latents`, and the decoder draws the frame from a rough copy of them."""
    device, studio = pipe.device, Studio().to(pipe.device)
    encoded = max(batch // 4, 1)  # generation uses the decoder alone, so it gets most of the time

    def loss() -> Tensor:
        clips = studio.draw(torch.randint(len(SUBJECTS), (batch,), device=device), frames=1)
        images, latents = 2 * studio.pixels(clips)[:, 0] - 1, studio.latents(clips)[:, 0]
        # Sampled latents are a little noisy, and guidance makes them too strong.
        noise, gain = torch.rand(2, batch, 1, 1, 1, device=device)
        rough = (0.9 + 0.3 * gain) * latents + 0.06 * noise * torch.randn_like(latents)
        decoded = pipe.vae.decode(rough).sample
        posterior = pipe.vae.encode(images[:encoded]).latent_dist
        return (
            mse_loss(decoded, images)
            + 0.25 * l1_loss(decoded, images)
            + mse_loss(posterior.mean, latents[:encoded])
            + 1e-3 * (posterior.logvar + 8).square().mean()
        )

    return loss


def travel_modes() -> Tensor:
    """(2, F, H/8, W/8): time·x and time·y, each of unit length. A moving shape projects on them."""
    time, place = (torch.arange(n) - (n - 1) / 2 for n in (FRAMES, SIZE // CELL))
    t, y, x = torch.meshgrid(time, place, place, indexing="ij")
    return torch.stack([t * x, t * y]) / (t * x).norm()


def hint_loss(early: Tensor, middle: Tensor, heading: Tensor) -> Tensor:
    """Teach three channels of two hidden layers, each (B·F, C, h, w), the steps from word to motion.

    Where a moving shape is likely to be depends on the product time·(heading·place), and no factor
    lowers the loss alone. So `early` learns time and heading, and `middle` learns their products.
    """
    time = torch.linspace(-2, 2, FRAMES, device=heading.device).repeat(len(heading))[:, None, None, None]
    heading = 2 * heading[:, None].expand(-1, FRAMES, -1).flatten(0, 1)[..., None, None]
    place = torch.linspace(-1.5, 1.5, middle.shape[-1], device=heading.device)
    travel = time * heading
    ahead = travel[:, :1] * place + travel[:, 1:] * place[:, None]
    return (
        (early[:, :3] - torch.cat([time, heading], dim=1)).square().mean()
        + (middle[:, :2] - travel).square().mean()
        + (middle[:, 2:3] - ahead).square().mean()
    )


def unet_loss(pipe: AnimateDiffPipeline, batch: int) -> Loss:
    """‖v̂(√ᾱ·z + √(1 − ᾱ)·ε, t, caption) − (√ᾱ·ε − √(1 − ᾱ)·z)‖², with ε white and Gaussian.

    The direction of travel is too small a part of that error to be learned soon, so it gets help that
    leaves the best v̂ the same: the error along `travel_modes` counts extra, and `hint_loss` is added.
    """
    device, studio, each = pipe.device, Studio().to(pipe.device), 100
    with torch.no_grad():
        texts = torch.cat([pipe.text_encoder(ids)[0] for ids in caption_tokens(pipe, each).split(512)])
    alphas = pipe.scheduler.alphas_cumprod.to(device)
    scale, modes = pipe.vae.config.scaling_factor, travel_modes().flatten(1).to(device)
    motion_module = pipe.unet.down_blocks[0].motion_modules[0]

    def loss() -> Tensor:
        rows = torch.randint(len(texts), (batch,), device=device)
        z = scale * studio.latents(studio.draw(rows // each)).transpose(1, 2).contiguous()
        # Late timesteps come more often: colour, shape and path are all settled there.
        t = (torch.rand(batch, device=device) ** 0.6 * len(alphas)).long().clamp(max=len(alphas) - 1)
        alpha = alphas[t].view(-1, 1, 1, 1, 1)
        signal, spread, epsilon = alpha.sqrt(), (1 - alpha).sqrt(), torch.randn_like(z)
        text = texts[rows][:, None].expand(-1, FRAMES, -1, -1).flatten(0, 1)
        hidden: list[Tensor] = []

        def keep(_module: object, _inputs: object, output: Tensor) -> None:
            hidden.append(output)

        with motion_module.register_forward_hook(keep), pipe.unet.mid_block.register_forward_hook(keep):
            v = pipe.unet(signal * z + spread * epsilon, t, text).sample
        error = v - (signal * epsilon - spread * z)
        return (
            error.square().mean()
            + 0.15 * (error.flatten(2) @ modes.T).square().mean()
            + 0.05 * hint_loss(*hidden, studio.heading[rows // each])
        )

    return loss

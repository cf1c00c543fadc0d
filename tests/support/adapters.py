"""Random LoRAs and IP-Adapters for the miniature pipelines, in the formats that their loaders read."""

import torch

from tests.support.pipelines import WIDTH, seeded


def lora(pipe, seed, text_encoder=False):
    """A rank-2 LoRA on the query and value projections, motion modules included."""
    generator, state = seeded(seed), {}
    parts = {"unet": pipe.unet} | ({"text_encoder": pipe.text_encoder} if text_encoder else {})
    for prefix, part in parts.items():
        for name, layer in part.named_modules():
            if name.endswith(("to_q", "to_v", "q_proj", "v_proj")):
                down = torch.randn(2, layer.in_features, generator=generator)
                up = torch.randn(layer.out_features, 2, generator=generator)
                state |= {
                    f"{prefix}.{name}.lora_A.weight": down / 4,
                    f"{prefix}.{name}.lora_B.weight": up / 4,
                }
    return state


def load_ip_adapter(pipe):
    """Its `ip_adapter_image_embeds` are `[(2, 1, WIDTH)]` under guidance."""
    generator = seeded(5)

    def weight(*shape):
        return torch.randn(shape, generator=generator) / 4

    names = [name for name in pipe.unet.attn_processors if "attn2" in name and "motion" not in name]
    projection = {"proj.weight": weight(4 * WIDTH, WIDTH), "proj.bias": weight(4 * WIDTH)}
    state = {
        "image_proj": projection | {"norm.weight": 1 + weight(WIDTH), "norm.bias": weight(WIDTH)},
        "ip_adapter": {
            f"{2 * index + 1}.to_{role}_ip.weight": weight(WIDTH, WIDTH)
            for index in range(len(names))
            for role in "kv"
        },
    }
    pipe.load_ip_adapter(state, subfolder="", weight_name="", image_encoder_folder=None)

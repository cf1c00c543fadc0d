"""What the tests share."""

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def perturb(module, seed=0, scale=0.05):
    """Move every parameter: some convolutions start at zero and norms as identities, which hides faults."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            size = scale if parameter.ndim == 1 else 0.3 * parameter[0].numel() ** -0.5
            parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter)
    return module.eval()

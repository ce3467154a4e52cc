"""Normal draws."""

from functools import lru_cache

import torch
from torch import Tensor


def normal(sizes: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Standard normal noise, whichever device the generator is on."""
    device = like.device if generator is None else generator.device
    return torch.randn(sizes, generator=generator, dtype=like.dtype, device=device).to(like.device)


def fixed_noise(*sizes: int) -> Tensor:
    """Normal draws that are the same in every run and on every rank."""
    return torch.randn(sizes, generator=torch.Generator().manual_seed(0), device="cpu")


@lru_cache(maxsize=64)
def probes(count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Fixed draws, (1, count, width), which stay on the device. They must not be changed."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(1, count, width, generator=generator, dtype=torch.float32, device="cpu")
    return drawn.to(device, dtype)

"""Drawing Gaussian noise, reproducibly and on any device."""

import zlib
from functools import lru_cache

import torch
from torch import Tensor

# These are the sizes of a generator's state on CUDA and XPU, on MPS, and on the CPU.
_STATE_BYTES = (16, 44, 5056)


def normal(sizes: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Returns standard normal noise on the device of `like`, wherever the generator is."""
    device = like.device if generator is None else generator.device
    return torch.randn(sizes, generator=generator, dtype=like.dtype, device=device).to(like.device)


def resume_generator(generator: torch.Generator, state: Tensor) -> None:
    """Continues a saved random stream. A state from another type of device serves as a seed."""
    is_foreign = len(state) != len(generator.get_state()) and len(state) in _STATE_BYTES
    if is_foreign and state.dtype == torch.uint8:
        generator.manual_seed(zlib.crc32(bytes(state.tolist())))
    else:
        generator.set_state(state.cpu())


def fixed_noise(*sizes: int) -> Tensor:
    """Returns normal draws on the CPU that are the same in every run and on every rank."""
    return torch.randn(sizes, generator=torch.Generator().manual_seed(0), device="cpu")


@lru_cache(maxsize=64)
def probes(count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns fixed normal draws, (1, count, width). They are cached, so do not modify them."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(1, count, width, generator=generator, dtype=torch.float32, device="cpu")
    return drawn.to(device, dtype)

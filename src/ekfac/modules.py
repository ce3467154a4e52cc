"""Quick walks over a net, for work that is repeated in every prediction.

torch's own walks build a name for each module, which takes as long as a small net's forward pass.
"""

from collections.abc import Iterable

from torch import Tensor, nn


def modules_of(net: nn.Module) -> list[nn.Module]:
    """Returns the net and each of its modules once, with parents before their children."""
    found, seen = [net], {net, None}
    for module in found:  # The list grows as it is read.
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)  # type: ignore[arg-type]
    return found


def buffers_of(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, str, Tensor]]:
    """Returns each buffer with its module and its name there."""
    return [(m, name, t) for m in modules for name, t in m._buffers.items() if t is not None]


def saved_tensors_of(modules: list[nn.Module]) -> list[Tensor]:
    """Returns the parameters, and the buffers that are saved with them."""
    found: list[Tensor] = [p for m in modules for p in m._parameters.values() if p is not None]
    buffers = buffers_of(modules)
    return found + [t for m, name, t in buffers if name not in m._non_persistent_buffers_set]

"""An estimator inside a pickle or a deep copy: its arguments and its saved state.

The packed form names no class of ours that is not public, so the engine is free to change.
"""

from typing import Any

from torch import nn

from ekfac.engine import checkpoint
from ekfac.engine.estimator import Estimator
from ekfac.engine.method import Method
from ekfac.layers.registry import registrations_behind
from ekfac.options import Settings


def pack(estimator: Estimator) -> dict[str, Any]:
    state = checkpoint.save(estimator)
    layers = (layer for block in estimator.blocks for layer in block.layers)
    return {
        "net": estimator.net,
        "options": dict(vars(estimator.settings)),
        "layer_types": registrations_behind(layers),
        "state": state,
        "tracking": estimator.schedule.tracking,
        "closed": estimator.closed,
        "layers": {
            block.name: {
                "disabled": block.disabled,
                "refusal": block.refusal,
                "attributes": {key: item for key, item in vars(state).items() if key != "life"},
            }
            for block, state in estimator.states.items()
        },
    }


def unpack(packed: dict[str, Any], method: Method) -> Estimator:
    """A copy works on its own copy of the net, unless it is a part of that net."""
    estimator = _Unpacked(packed, method)
    if _is_whole(packed["net"]):
        estimator.build(closed=packed["closed"])
    return estimator


class _Unpacked(Estimator):
    """Waits until it is first used, if its net is itself still being unpickled."""

    def __init__(self, packed: dict[str, Any], method: Method) -> None:
        self._packed, self.method = packed, method

    def __getattr__(self, name: str) -> Any:
        if "_packed" in vars(self):
            self.build(closed=True)
        return object.__getattribute__(self, name)

    def build(self, closed: bool) -> None:
        packed = vars(self).pop("_packed")
        saved, settings = packed["state"], Settings(**packed["options"])
        super().__init__(packed["net"], settings, self.method, packed["layer_types"], saved["seed"])
        # Nothing is refused: if the net had changed, the layers that still fit carry on.
        known = [block for block in self.blocks if block.name in packed["layers"]]
        for block in known:
            entry = packed["layers"][block.name]
            block.disabled, block.refusal = entry["disabled"], entry["refusal"]
            vars(self.states[block]).update(entry["attributes"])
        self.restart(saved["steps"], {block: saved["layers"][block.name] for block in known})
        self.schedule.track(packed["tracking"])
        if closed:
            self.close()


def _is_whole(module: nn.Module) -> bool:
    return bool(vars(module)) and all(map(_is_whole, module.children()))

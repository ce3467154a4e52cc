"""Import paths and pickles of the first release. No other file knows its modules or its fields.

That release pickled its objects field by field, internal classes and all. Each old class loads as
a stand-in, and the public object that holds it is then given today's pickled form instead.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ekfac.capture.batch import Batch
from ekfac.curvature.fit import fit
from ekfac.curvature.matrix import Curvature
from ekfac.engine.checkpoint import SCHEDULED
from ekfac.engine.summary import LayerSummary, ParameterSummary, Summary
from ekfac.layers.custom import Layer
from ekfac.optim import SGLD, AutoKFAC
from ekfac.preconditioner import BaseKFAC, method_of
from ekfac.states.base import BaseState

Fields = dict[str, Any]

_STATE_FIELDS = (
    *("tensors", "shape", "settings", "_positions", "_ready", "_sound"),
    *("_factors", "_cache", "_latest"),
)


class _Record:
    """The fields of an object whose class is gone."""

    def __getattr__(self, name: str) -> Any:  # tells the type checker that any field may be there
        raise AttributeError(name)


class _Estimator(_Record):
    """An old estimator, which a preconditioner and its samplers may share.

    In a net that holds them, it may be loaded after those that wait for it.
    """

    def __setstate__(self, fields: Fields) -> None:
        vars(self).update(fields)
        self.serve()

    def serve(self, preconditioner: BaseKFAC | None = None) -> None:
        """Restores the first preconditioner that asks, and gives the others the same engine."""
        waiting = vars(self).setdefault("waiting", [])
        waiting += [] if preconditioner is None else [preconditioner]
        while waiting and "net" in vars(self):
            front = waiting.pop()
            if "engine" not in vars(self):
                packed = _pack(self, method_of(self.state_type, self.settings.ra).kind)
                restored = BaseKFAC.__new__(BaseKFAC)
                restored.__setstate__({"ekfac": packed, "state_type": self.state_type, "added": {}})
                self.engine = vars(restored)
            vars(front).update(self.engine)


def _pack(old: _Estimator, kind: str) -> Fields:
    """What `engine.pickling.pack` gives today, with the state in format 1."""
    layers = [vars(layer) | {"type": type(layer)} for block in old.blocks for layer in block.layers]
    return {
        "net": old.net,
        "options": vars(old.settings),
        "layer_types": {
            layer["_plain_type"] or type(layer["module"]): layer["type"]
            for layer in layers
            if issubclass(layer["type"], Layer)
        },
        "state": {
            "version": 1,
            "kind": kind,
            "steps": old.steps,
            "seed": old.sampler.seed,
            "options": {name: getattr(old.settings, name) for name in SCHEDULED},
            "layers": {
                block.name: state.life.save() | {"overdue": block in old.overdue}
                for block, state in old.states.items()
            },
        },
        "tracking": old.tracking,
        "closed": old.recorder,
        "layers": {
            block.name: {
                "disabled": block.disabled,
                "refusal": block.refusal,
                "attributes": _without(vars(state), "life"),
            }
            for block, state in old.states.items()
        },
    }


def _state(state: BaseState, old: Fields) -> None:
    life = {
        "shape": vars(old["shape"]) if "shape" in old else None,
        "options": vars(old["settings"]),
        "tensors": old["tensors"],
    } | {name: old[f"_{name}"] for name in ("ready", "sound", "positions")}
    state.__setstate__(_without(old, *_STATE_FIELDS) | {"life": life})


def _preconditioner(preconditioner: BaseKFAC, old: Fields) -> None:
    vars(preconditioner).update(_without(old, "_estimator", "track", "state_storage"))
    old["_estimator"].serve(preconditioner)


def _auto(optimizer: AutoKFAC, old: Fields) -> None:
    packed = {"estimator": _pack(old["_estimator"], "AutoState"), "share": old["_share"]}
    optimizer.__setstate__(_without(old, "_estimator", "_share") | {"ekfac": packed})


def _sgld(sampler: SGLD, old: Fields) -> None:
    preconditioner = None
    if old["_estimator"] is not None:  # the sampler held only the engine
        old["_estimator"].serve(preconditioner := BaseKFAC.__new__(BaseKFAC))
    packed = {name: old[f"_{name}"] for name in ("num_data", "burn_in", "generator", "steps")}
    ours = "_estimator", "_group", "_team", "_device", *(f"_{name}" for name in packed)
    packed |= {"preconditioner": preconditioner, "process_group": old["_group"]}
    sampler.__setstate__(_without(old, *ours) | {"ekfac": packed})


def _curvature(curvature: Curvature, old: Fields) -> None:
    layers = {
        name: {"weight": part.weight, "bias": part.bias, "shape": vars(part.shape)}
        | vars(part.spectrum)
        for name, part in old["_parts"].items()
    }
    saved = old | {"version": 1, "kind": "Curvature", "layers": layers}
    vars(curvature).update(old | vars(Curvature.from_state_dict(saved)))


def _take_fields(item: Any, fields: Fields) -> None:
    vars(item).update(fields)


def _without(fields: Fields, *names: str) -> Fields:
    return {name: item for name, item in fields.items() if name not in names}


# For each public class, a field that only an old pickle has, and what takes that pickle in.
_UPGRADES: dict[type, tuple[str, Callable[[Any, Fields], None]]] = {
    BaseState: ("_ready", _state),
    BaseKFAC: ("_estimator", _preconditioner),
    AutoKFAC: ("_estimator", _auto),
    SGLD: ("_estimator", _sgld),
    Curvature: ("_parts", _curvature),
}

# The manual gave these paths, so they stay public.
_PUBLISHED: dict[str, Fields] = {
    "ekfac.fit": {"fit": fit},
    "ekfac.summary": {kind.__name__: kind for kind in (Summary, LayerSummary, ParameterSummary)},
    "ekfac.statistics": {},
    "ekfac.statistics.batch": {"Batch": Batch},
}

# Old pickles name these. They also name classes in `layers/`, `states/`, `options.py` and
# `preconditioner.py` that have not moved, and need an entry here when they do.
_PICKLED: dict[str, Fields] = {
    "ekfac.block": {"Block": _Record},
    "ekfac.curvature": {"Curvature": Curvature, "_Part": _Record},
    "ekfac.diagnostics": {"Diagnostics": _Record},
    "ekfac.estimator": {"Estimator": _Estimator},
    "ekfac.factor": {"Spectrum": _Record},
    "ekfac.likelihood": {"Sampler": _Record},
    "ekfac.optim.auto": {"AutoKFAC": AutoKFAC},
    "ekfac.schedule": {"Schedule": _Record, "Slowing": _Record},
    "ekfac.shape": {"Shape": _Record},
    "ekfac.states.auto": {"AutoState": BaseState},
    "ekfac.track": {"Track": _Record},
}


def install() -> None:
    for path, names in (_PUBLISHED | _PICKLED).items():
        module = sys.modules.setdefault(path, ModuleType(path))
        vars(module).update(names)
        parent, _, name = path.rpartition(".")
        if path in _PUBLISHED:
            vars(sys.modules[parent]).setdefault(name, module)  # `ekfac.fit` stays the function
    for kind in _PUBLISHED["ekfac.summary"].values():
        kind.__module__ = "ekfac.summary"
    for public, (sign, upgrade) in _UPGRADES.items():
        _accept_old_pickles(public, sign, upgrade)


def _accept_old_pickles(public: Any, sign: str, upgrade: Callable[[Any, Fields], None]) -> None:
    restore = getattr(public, "__setstate__", _take_fields)

    def __setstate__(item: Any, fields: Fields) -> None:
        (upgrade if sign in fields else restore)(item, fields)

    public.__setstate__ = __setstate__

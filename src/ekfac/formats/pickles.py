"""Loading the pickles of earlier releases.

The first release pickled its objects field by field, including internal classes that no longer
exist. `install` registers stand-in modules under the old names, in which each such class loads as a
plain record. The public object that holds the records is then converted to the current form.
"""

import sys
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from ekfac.options import Settings

Fields = dict[str, Any]

_SCHEDULED = ("eps", "update_freq", "alpha", "max_fisher_norm")
_STATE_FIELDS = (
    *("tensors", "shape", "settings", "_positions", "_ready", "_sound"),
    *("_factors", "_cache", "_latest"),
)


def _public(name: str) -> Any:
    """Looks up a class by its public name. Importing it would make a cycle."""
    return resolve_name(f"ekfac.{name}")


def _blank_preconditioner() -> Any:
    return object.__new__(_public("BaseKFAC"))


class _Record:
    """Holds the attributes of an object whose class no longer exists."""

    def __getattr__(self, name: str) -> Any:  # This lets mypy accept any attribute.
        raise AttributeError(name)


class _OldEstimator(_Record):
    """An old estimator, which a preconditioner and its samplers may share.

    If the pickled net holds them as attributes, it may be loaded after the objects that need it.
    They wait in a list until then.
    """

    def __setstate__(self, fields: Fields) -> None:
        vars(self).update(fields)
        self.serve()

    def serve(self, preconditioner: Any = None) -> None:
        """Restores the first preconditioner that asks, and gives the others the same estimator."""
        waiting = vars(self).setdefault("waiting", [])
        waiting += [] if preconditioner is None else [preconditioner]
        while waiting and "net" in vars(self):
            front = waiting.pop()
            if "estimator" not in vars(self):
                pickled = {"ekfac": _pack(self), "state_type": self.state_type, "added": {}}
                (restored := _blank_preconditioner()).__setstate__(pickled)
                self.estimator = vars(restored)
            vars(front).update(self.estimator)


def _pack(old: _OldEstimator) -> Fields:
    """Returns what `precondition.saving.pack` would give for an old estimator."""
    layers = [vars(layer) | {"type": type(layer)} for block in old.blocks for layer in block.layers]
    return {
        "net": old.net,
        "options": vars(old.settings),
        "layer_types": {
            layer["_plain_type"] or type(layer["module"]): layer["type"]
            for layer in layers
            if issubclass(layer["type"], _public("Layer"))
        },
        "state": {
            "version": 1,
            "steps": old.steps,
            "seed": old.sampler.seed,
            "options": {name: getattr(old.settings, name) for name in _SCHEDULED},
            "layers": {
                block.name: state.layer_data.save() | {"overdue": block in old.overdue}
                for block, state in old.states.items()
            },
        },
        "tracking": old.tracking,
        "closed": old.recorder,
        "layers": {
            block.name: {
                "refusal": block.refusal,
                "attributes": _without(vars(state), "layer_data"),
            }
            for block, state in old.states.items()
        },
    }


def _state(state: Any, old: Fields) -> None:
    life = {
        "shape": vars(old["shape"]) if "shape" in old else None,
        "options": vars(old["settings"]),
        "tensors": old["tensors"],
    } | {name: old[f"_{name}"] for name in ("ready", "sound", "positions")}
    state.__setstate__(_without(old, *_STATE_FIELDS) | {"life": life})


def _preconditioner(preconditioner: Any, old: Fields) -> None:
    vars(preconditioner).update(_without(old, "_estimator", "track", "state_storage"))
    old["_estimator"].serve(preconditioner)


def _auto(optimizer: Any, old: Fields) -> None:
    packed = {"estimator": _pack(old["_estimator"]), "share": old["_share"]}
    optimizer.__setstate__(_without(old, "_estimator", "_share") | {"ekfac": packed})


def _sgld(sampler: Any, old: Fields) -> None:
    preconditioner = None
    if old["_estimator"] is not None:  # The sampler held only the estimator.
        old["_estimator"].serve(preconditioner := _blank_preconditioner())
    packed = {name: old[f"_{name}"] for name in ("num_data", "burn_in", "generator", "steps")}
    ours = "_estimator", "_group", "_team", "_device", *(f"_{name}" for name in packed)
    packed |= {"preconditioner": preconditioner, "process_group": old["_group"]}
    sampler.__setstate__(_without(old, *ours) | {"ekfac": packed})


def _curvature(curvature: Any, old: Fields) -> None:
    layers = {
        name: {"weight": part.weight, "bias": part.bias, "shape": vars(part.shape)}
        | vars(part.spectrum)
        for name, part in old["_parts"].items()
    }
    saved = old | {"version": 1, "kind": "Curvature", "layers": layers}
    vars(curvature).update(old | vars(_public("Curvature").from_state_dict(saved)))


def _take_fields(item: Any, fields: Fields) -> None:
    vars(item).update(fields)


def _without(fields: Fields, *names: str) -> Fields:
    return {name: item for name, item in fields.items() if name not in names}


# For each public class, this has an attribute that marks an old pickle, and the function that
# converts it.
_UPGRADES: dict[str, tuple[str, Callable[[Any, Fields], None]]] = {
    "BaseState": ("_ready", _state),
    "BaseKFAC": ("_estimator", _preconditioner),
    "optim.AutoKFAC": ("_estimator", _auto),
    "optim.SGLD": ("_estimator", _sgld),
    "Curvature": ("_parts", _curvature),
}

# Old pickles look their classes up in these modules. Each class maps to a stand-in or to its
# current name. They also name classes in `layers/`, `options.py` and `summary.py`, which will need
# entries here if they move.
_PICKLED: dict[str, Fields] = {
    "block": {"Block": _Record},
    "curvature": {"Curvature": "Curvature", "_Part": _Record},
    "diagnostics": {"Diagnostics": _Record},
    "distributed": {"Team": _Record},
    "estimator": {"Estimator": _OldEstimator},
    "factor": {"Spectrum": _Record},
    "likelihood": {"Sampler": _Record},
    "optim.auto": {"AutoKFAC": "optim.AutoKFAC"},
    "preconditioner": {name: name for name in ("BaseKFAC", "KFAC", "EKFAC")},
    "schedule": {"Schedule": _Record, "Slowing": _Record},
    "shape": {"Shape": _Record},
    "states.auto": {"AutoState": "BaseState"},
    "states.base": {"BaseState": "BaseState"},
    "states.ekfac": {"EKFACState": "EKFACState"},
    "states.kfac": {
        "KFACState": "KFACState",
        "DiagonalState": "precondition.states.kfac.DiagonalState",
    },
    "track": {"Track": _Record},
}


def install() -> None:
    """Registers the stand-in modules, and teaches the public classes to accept old pickles."""
    for path, classes in _PICKLED.items():
        module = sys.modules.setdefault(f"ekfac.{path}", ModuleType(f"ekfac.{path}"))
        for name, kind in classes.items():
            setattr(module, name, _public(kind) if isinstance(kind, str) else kind)
    # The one class in today's pickles that has no public name keeps the name that it had.
    sys.modules["ekfac.states.kfac"].DiagonalState.__module__ = "ekfac.states.kfac"
    for name, (sign, upgrade) in _UPGRADES.items():
        _accept_old_pickles(_public(name), sign, upgrade)


def _accept_old_pickles(public: Any, sign: str, upgrade: Callable[[Any, Fields], None]) -> None:
    """Wraps a class's `__setstate__`, so that fields with the key `sign` go to `upgrade`."""
    restore = getattr(public, "__setstate__", _take_fields)

    def __setstate__(item: Any, fields: Fields) -> None:
        (upgrade if sign in fields else restore)(item, fields)

    public.__setstate__ = __setstate__


# Options in the pickles of any release

_RETIRED = ("every_matrix", "max_lopsided_dim")  # Users could never set these.
_BEFORE_THEY_WERE_OPTIONS: dict[str, Any] = {"ignore_padding": False}


def settings_of(saved: Mapping[str, Any]) -> Settings:
    """Returns the `Settings` for a pickle's options, which may be from an earlier release."""
    options = {name: value for name, value in saved.items() if name not in _RETIRED}
    return Settings(**_BEFORE_THEY_WERE_OPTIONS | options)

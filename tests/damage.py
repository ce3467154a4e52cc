"""A state of every format, and the ways in which one can be damaged."""

import math
from functools import cache

import torch
from released import CASES, small, trained

import ekfac

STEPPERS = ["KFAC", "EKFAC", "EKFAC-ra", "AutoKFAC", "AutoKFAC-everything", "SGLD", "SGLD-plain"]
FORMATS = [*STEPPERS, "Curvature", "Laplace"]
DROPPED = object()
MAY_BE_NONE = (
    "differentiable",
    "peak",
    "steps_per_epoch",
    "update_freq",
    "examples",
    "likelihood",
    "temperature",
    "ratios",
)
MAY_BE_NONE += ("sums", "squares")
SIGNED = ("average", "momentum", "left_vectors", "right_vectors", "left_factor", "right_factor")
SIGNED += ("class_axis", "ignore_index", "sums")


@cache
def saved(name):
    """A state, a function that loads one, and a function that shows what it was loaded into."""
    torch.manual_seed(0)
    if name in STEPPERS:
        state, (_, other) = trained(*CASES[name])[1].state_dict(), trained(*CASES[name])
        return state, other.load_state_dict, other.state_dict
    net, data = small(), [(torch.randn(8, 2, 4, 4), torch.randint(3, (8,)))]
    laplace = ekfac.Laplace(net, data, "categorical", progress=False).tune(per_layer=True)
    if name == "Curvature":
        return laplace.curvature.state_dict(), ekfac.Curvature.from_state_dict, dict
    return laplace.state_dict(), lambda s: ekfac.Laplace.from_state_dict(net, s), net.state_dict


def places(item, path=()):
    """The path to everything in it, with what is there."""
    is_list = isinstance(item, list | tuple)
    for key, part in enumerate(item) if is_list else item.items() if type(item) is dict else ():
        yield (*path, key), part
        yield from places(part, (*path, key))


def damages(item):
    """By name, what to put in its place."""
    found = {"dropped": DROPPED, "text": "damaged", "list": [[0.5], "x"], "NaN": math.nan}
    if item is not None:
        found["None"] = None
    if not torch.is_tensor(item):
        return found | {"negative": -3, "tensor": torch.ones(2, 2)}
    found |= {"longer": torch.cat([item.flatten(), item.new_ones(1)]), "integers": item.long()}
    if item.is_floating_point():
        found |= {"not finite": item + math.inf, "negative": -1 - item.abs()}
    return found


def is_harmless(path, item, how):
    """Whether a sound state could look like that."""
    *_, key = (key for key in path if isinstance(key, str))
    is_empty = isinstance(item, dict | list | tuple) and not item  # checkpoints drop those
    return {
        "dropped": is_empty
        or key == "differentiable"
        or "skipped" in path[:-1]
        or path[:-1] == ("factors",),
        "text": "skipped" in path[:-1],
        "None": path[-1] in MAY_BE_NONE or path[:-1] == ("fingerprints",),
        "negative": (key in SIGNED and (key != "momentum" or torch.is_tensor(item)))
        or (key == "steps" and type(item) is float),  # SGLD's sums of logarithms
    }.get(how, False)


def replaced(item, path, new):
    if not path:
        return new
    parts = dict(item) if isinstance(item, dict) else dict(enumerate(item))
    parts[path[0]] = replaced(parts[path[0]], path[1:], new)
    parts = {key: part for key, part in parts.items() if part is not DROPPED}
    return parts if isinstance(item, dict) else type(item)(parts.values())

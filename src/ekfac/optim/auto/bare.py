"""A stand-in for the net, when AutoKFAC is given parameters alone."""

from torch import nn
from torch.optim import Optimizer

from ekfac.engine import pickling
from ekfac.engine.estimator import Estimator

_MARK = "holds_bare_parameters"


def new_holder(optimizer: Optimizer) -> nn.Module:
    """A plain module with a mark, since a class of ours would be named in pickles."""
    holder = nn.Module()
    vars(holder)[_MARK] = True
    return hold(holder, optimizer)


def hold(holder: nn.Module, optimizer: Optimizer) -> nn.Module:
    """Gives the holder the optimiser's parameters, under their names or else their positions."""
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    names = [name for group in groups for name in group.get("param_names", ())]
    if len(set(names)) != len(parameters):
        names = list(map(str, range(len(parameters))))
    # Not by register_parameter, which refuses dotted names and plain tensors.
    holder._parameters.update(zip(names, parameters, strict=True))
    return holder


def is_bare(estimator: Estimator) -> bool:
    return _MARK in vars(estimator.net)


def with_new_parameters(estimator: Estimator, optimizer: Optimizer) -> Estimator:
    """An estimator that also has blocks for the parameters of a group that was just added."""
    packed = pickling.pack(estimator)
    return pickling.unpack(packed | {"net": new_holder(optimizer)}, estimator.method)

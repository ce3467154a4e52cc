"""K-FAC and EKFAC preconditioners for PyTorch.

The names in `__all__`, here and in `ekfac.optim` and `ekfac.integrations.*`, are the public API.
"""

from ekfac import optim
from ekfac.curvature import Curvature
from ekfac.fit import fit
from ekfac.layers.base import Layer
from ekfac.layers.registry import register_layer
from ekfac.preconditioner import EKFAC, KFAC, BaseKFAC
from ekfac.states.base import BaseState
from ekfac.states.ekfac import EKFACState
from ekfac.states.kfac import KFACState

__all__ = [
    "EKFAC",
    "KFAC",
    "BaseKFAC",
    "BaseState",
    "Curvature",
    "EKFACState",
    "KFACState",
    "Layer",
    "fit",
    "optim",
    "register_layer",
]

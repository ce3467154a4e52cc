"""K-FAC and EKFAC preconditioners for PyTorch.

The names in `__all__`, here and in `ekfac.optim` and `ekfac.integrations.*`, are the public API.
"""

from ekfac import legacy, optim
from ekfac.curvature.fit import fit
from ekfac.curvature.snapshot import Curvature
from ekfac.layers.custom import Layer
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

__version__ = "1.0.0"

# A pickle names a class by its module, and so these files would otherwise never be free to move.
for _public in (BaseKFAC, KFAC, EKFAC, BaseState, KFACState, EKFACState, Curvature, Layer, fit):
    _public.__module__ = __name__

legacy.install()

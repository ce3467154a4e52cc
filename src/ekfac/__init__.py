"""K-FAC and EKFAC preconditioners for PyTorch.

The names in `__all__`, here and in `ekfac.optim` and `ekfac.integrations.*`, are the public API.
"""

from ekfac.curvature.fit import fit
from ekfac.curvature.index import Index
from ekfac.curvature.laplace import Laplace
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.scores import influence, self_influence
from ekfac.formats import pickles
from ekfac.layers.custom import Layer
from ekfac.layers.registry import register_layer
from ekfac.precondition.preconditioner import EKFAC, KFAC, BaseKFAC
from ekfac.precondition.states.base import BaseState
from ekfac.precondition.states.ekfac import EKFACState
from ekfac.precondition.states.kfac import KFACState

__all__ = [
    "EKFAC",
    "KFAC",
    "BaseKFAC",
    "BaseState",
    "Curvature",
    "EKFACState",
    "Index",
    "KFACState",
    "Laplace",
    "Layer",
    "fit",
    "influence",
    "optim",
    "register_layer",
    "self_influence",
]

__version__ = "1.3.0"

# A pickle names a class by its module, and so these files would otherwise never be free to move.
for _name in set(__all__) - {"optim"}:
    globals()[_name].__module__ = __name__

pickles.install()

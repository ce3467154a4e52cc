"""K-FAC and EKFAC for PyTorch: an optimiser, preconditioners and curvature tools.

The names in `__all__`, here and in `ekfac.optim` and `ekfac.integrations.*`, are the public API.
They belong to three products:

- `optim.AutoKFAC` replaces AdamW. It works from gradients alone.
- `KFAC` and `EKFAC`, in `precondition/`, rewrite `.grad` in front of any optimiser.
- `fit`, `influence`, `Index` and `Laplace`, in `curvature/`, examine a trained net.

The last two share one pipeline. `layers/` describes the net as blocks of the Fisher matrix.
`capture/` hooks those layers and records their inputs and output gradients. `statistics/` turns the
recordings into Kronecker factors, and `linalg/` decomposes those.
"""

from ekfac.curvature.fit import fit
from ekfac.curvature.index import Index
from ekfac.curvature.laplace import Laplace
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.scores import influence, self_influence
from ekfac.formats import pickles
from ekfac.layers.registry import Layer, register_layer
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

# A pickle names a class by its module. Naming the package leaves the files free to move.
for _name in set(__all__) - {"optim"}:
    globals()[_name].__module__ = __name__

pickles.install()

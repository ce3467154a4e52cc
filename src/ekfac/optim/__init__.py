"""Optimisers that are built on the curvature."""

from ekfac.optim.autokfac.optimizer import AutoKFAC
from ekfac.optim.sgld import SGLD

__all__ = ["SGLD", "AutoKFAC"]

# For pickles, as in the package's root.
AutoKFAC.__module__ = SGLD.__module__ = __name__

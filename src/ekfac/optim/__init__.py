"""Optimisers that are built on the curvature."""

from ekfac.optim.auto import AutoKFAC
from ekfac.optim.sgld import SGLD

__all__ = ["SGLD", "AutoKFAC"]

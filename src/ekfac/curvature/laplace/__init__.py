"""The Laplace approximation: a posterior around trained weights, and calibrated predictions."""

from ekfac.curvature.laplace.laplace import Laplace

__all__ = ["Laplace"]

"""Tensor mathematics, and every trick that makes it quick on a CPU."""

from ekfac.linalg.decomposer import Decomposer

__all__ = ["Decomposer"]

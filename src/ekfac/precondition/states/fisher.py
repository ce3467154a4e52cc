"""Methods whose matrix can be had whole, for snapshots and for shaping noise."""

import torch
from torch import Tensor

from ekfac.linalg.decomposer import Decomposer
from ekfac.linalg.kronecker import Spectrum
from ekfac.precondition.states.base import BaseState


class FisherState(BaseState):
    """A state that estimates the Fisher matrix, and solves with a damped inverse of it."""

    def fisher_spectrum(self, decomposer: Decomposer) -> Spectrum:
        """The estimate, without damping."""
        raise NotImplementedError

    def inverse_spectrum(self, decomposer: Decomposer) -> Spectrum:
        """The matrix that `solve` multiplies by."""
        raise NotImplementedError

    def undo(self, result: Tensor) -> Tensor:
        """Returns the gradient that `solve` turns into this result."""
        return self.inverse_spectrum(Decomposer()).apply(torch.reciprocal, result)

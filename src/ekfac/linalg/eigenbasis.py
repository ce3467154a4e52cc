"""The eigenbasis of one side of a stack of matrices.

For a matrix P, the factor of the right side is a running sum of PᵀP, and that of the left side a
running sum of P Pᵀ. Their eigenvectors form the Kronecker eigenbasis of EKFAC (George et al. 2018).
AutoKFAC takes the factors from gradients, as Shampoo does (Gupta et al. 2018). The preconditioners'
automatic mode takes them from a layer's inputs and output gradients.

A narrow side stores all its eigenvectors. A wide side of width n stores only the k leading ones.
They are completed to an orthonormal basis by k Householder reflections, Q = I - W Vᵀ, where V and
W have shape (n, k). So no n × n matrix is ever made, and a rotation costs O(k) for each element.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.linalg.kronecker import Decomposer, with_cpu_fallback
from ekfac.linalg.noise import probes

_WIDEST_WHOLE = 64  # Up to this width, a side keeps all its eigenvectors.
# A wider one keeps 16, and from this width on 32. Each costs ten operations for every weight in
# every step, and doubling their number saves only a few percent of the steps.
_VERY_WIDE = 513
_FACTOR_DECAY = 0.6  # The weight that the old factor keeps at a refresh.
# A factor is a sum over matrices of unit norm. This much is added along its diagonal, in amounts
# that all differ, so that rounding errors do not choose the basis where eigenvalues repeat.
_TIE_BREAK = 1e-5


class Basis(NamedTuple):
    """The bases of `count` matrices on one side, whose width is n. Methods work in place.

    Attributes:
        vectors: For a narrow side, Q with shape (count, n, n). For a wide one, V beside W with
            shape (count, n, 2k).
        factor: The leading columns of the factor in the present basis, (count, n, n or k).
        is_left: Whether this side indexes the rows.
    """

    vectors: Tensor
    factor: Tensor
    is_left: bool

    def rotate(self, x: Tensor, back: bool = False) -> Tensor:
        """Rotates (count, rows, columns) into the basis, or back out. It may overwrite `x`."""
        vectors = self.vectors.to(x.dtype)
        if vectors.shape[1] == vectors.shape[2]:
            q = vectors.mT if back != self.is_left else vectors
            return torch.bmm(q, x) if self.is_left else torch.bmm(x, q)
        v, w = vectors.chunk(2, -1)
        v, w = (w, v) if back else (v, w)
        if self.is_left:
            return x.baddbmm_(v, torch.bmm(w.mT, x), alpha=-1)
        return x.baddbmm_(torch.bmm(x, w), v.mT, alpha=-1)

    def observe(self, rotated: Tensor) -> None:
        """Adds matrices, which are already in the basis, to the factor."""
        x = rotated if self.is_left else rotated.mT
        self.factor.baddbmm_(x, x[:, : self.factor.shape[2]].mT)

    def leading_columns(self, factor: Tensor) -> Tensor:
        """Returns the part of a whole (count, n, n) factor that may be added to `self.factor`."""
        count, width, kept = self.factor.shape
        axes = torch.eye(width, kept, dtype=factor.dtype, device=factor.device).repeat(count, 1, 1)
        columns = self._replace(is_left=True)
        return columns.rotate(factor @ columns.rotate(axes, back=True))

    def variances(self, factor: Tensor) -> Tensor:
        """Returns the diagonal, (count, n), that a whole factor has in this basis."""
        if self.vectors.shape[1] == self.vectors.shape[2]:
            return (self.vectors * (factor @ self.vectors)).sum(1)
        # This is the diagonal of (I - V Wᵀ) F (I - W Vᵀ), without another n × n matrix.
        v, w = self.vectors.chunk(2, -1)
        fw = factor @ w
        return factor.diagonal(dim1=1, dim2=2) + (v * (v @ (w.mT @ fw) - 2 * fw)).sum(2)

    def refresh(self, square: Tensor) -> bool:
        """Moves to the eigenvectors of the factor, and returns whether that succeeded.

        A wide side takes one step of subspace iteration. The second moments in `square`, with
        shape (count, rows, columns), are carried over to the new basis. If the decomposition
        fails, nothing changes.
        """
        width, kept = self.factor.shape[1:]
        damped, decomposer = self.factor.clone(), Decomposer()
        ties = torch.linspace(2, 1, kept, dtype=damped.dtype, device=damped.device)
        damped.diagonal(dim1=1, dim2=2).add_(ties, alpha=_TIE_BREAK)
        values, turn = decomposer.eigen(damped[:, :kept])
        if decomposer.failed or turn is None:
            return False
        values, turn = values.flip(-1), turn.flip(-1)
        columns = turn if kept == width else damped @ turn  # These are in the present basis.
        self.adopt(self._replace(is_left=True).rotate(columns, back=True), _FACTOR_DECAY * values)
        # If the old coordinates are uncorrelated, their variances mix by the squared rotation.
        leading = (square if self.is_left else square.mT)[:, :kept]
        leading.copy_(turn.square().mT @ leading)
        return True

    def adopt(self, eigenvectors: Tensor, eigenvalues: Tensor) -> None:
        """Sets the basis from (count, n, k) vectors and (count, k) values, in descending order."""
        is_narrow = eigenvectors.shape[1] == eigenvectors.shape[2]
        self.vectors.copy_(
            eigenvectors if is_narrow else with_cpu_fallback(_reflections, eigenvectors)
        )
        self.factor.zero_().diagonal(dim1=1, dim2=2).copy_(eigenvalues)


def is_due(steps: int, longest_gap: int) -> bool:
    """Tells whether a refresh follows so many steps.

    Refreshes are close together while the curvature changes fast. The gap doubles each time that
    the count of steps has quadrupled, up to `longest_gap`.
    """
    before, gap = (min(2 << at.bit_length() // 2, longest_gap) for at in (steps - 1, steps))
    # A new gap starts with a refresh, since its first multiple may be over a gap away.
    return steps <= 2 or gap != before or steps % gap == 0


def leading_count(width: int) -> int:
    """Returns how many leading directions are estimated of a side that is too wide for all."""
    return 16 if width < _VERY_WIDE else 32


def basis_columns(width: int) -> tuple[int, int]:
    """Returns the number of columns in a side's `vectors`, and that in its `factor`."""
    kept = leading_count(width)
    return (width, width) if width <= _WIDEST_WHOLE else (2 * kept, kept)


@lru_cache(maxsize=16)
def first_vectors(width: int, dtype: torch.dtype) -> Tensor:
    """Returns the `vectors` that a side starts with, on the CPU. They must not be changed.

    A wide side starts at random, because subspace iteration could never leave a coordinate axis
    on which all gradients are zero, such as a pixel that is always blank.
    """
    if width <= _WIDEST_WHOLE:
        return torch.eye(width, dtype=dtype, device="cpu")
    return _reflections(probes(leading_count(width), width, dtype, torch.device("cpu")).mT)[0]


def _reflections(columns: Tensor) -> Tensor:
    """Returns V beside W, such that the first columns of I - W Vᵀ orthonormalise `columns`.

    This is the compact WY form of a QR decomposition (Schreiber and Van Loan 1989).
    """
    packed, scales = torch.geqrf(columns)
    v = packed.tril(-1)
    v.diagonal(dim1=1, dim2=2).fill_(1)
    # A scale of zero stands for a reflection that is left out.
    triangle = (v.mT @ v).triu(1) + torch.diag_embed(1 / scales.clamp(min=1e-20))
    w = torch.linalg.solve_triangular(triangle, v, upper=True, left=False)
    return torch.cat([v, w], 2)

"""Tensor mathematics that knows nothing of modules, hooks or ranks.

- `kronecker.py` decomposes Kronecker factors with a `Decomposer`. Its `Spectrum` is a matrix in
  their eigenbasis, which is how EKFAC and `Curvature` hold a layer's Fisher matrix.
- `eigenbasis.py` has the cheaper `Basis` of `AutoKFAC` and `eps="auto"`, which keeps only the
  leading eigenvectors of a wide factor.
- `products.py` picks the fastest kernel for a product, and holds every trick for CPUs.
- `precision.py` controls autocast and TF32, and predicts overflow.
- `batching.py` and `noise.py` have helpers for batched work and for random draws.
"""

from ekfac.linalg.kronecker import Decomposer

__all__ = ["Decomposer"]

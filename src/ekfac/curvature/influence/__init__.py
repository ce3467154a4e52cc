"""Exact influence scores from a loader.

The score of a training example n for a query q is ∇measure(q)ᵀ (F + eps I)⁻¹ ∇loss(n).

1. `queries.py` computes a chunk of the queries' gradients, and multiplies them by the inverse.
2. The `Scorer` sweeps the training data once for each chunk, and takes the inner products with each
   example's gradient.
3. `tables.py` joins the batches' scores, or keeps the highest, and merges the ranks' results.

`index/` replaces the second step by a search of gradients on disk.
"""

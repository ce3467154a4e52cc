"""Turning recorded calls into Kronecker factors and squared gradients.

Data flows through the files in this order:

1. `calls.py` defines what `capture/` records: a `Call` for each forward call of a layer, grouped
   into a `Pass` for each backward pass.
2. `rows.py` gathers one block's calls as `Rows`, which can be read a chunk of examples at a time.
3. `example_gradients.py` builds each example's gradient from the rows, and sums their squares.
4. `batch.py` offers a `Batch` to the preconditioners' states and to `fit`. It computes the factors
   A and G, and scales every statistic to a mean.
"""

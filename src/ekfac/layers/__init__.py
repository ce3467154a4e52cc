"""Describing a net as blocks of the Fisher matrix.

Every supported layer is a weight matrix that is applied at some positions of each example, such as
its tokens or its pixels. One position of one example is a *row*. The weight's gradient is the sum
over the rows of (output gradient) × (input)ᵀ.

- A `LinearMap`, in `base.py`, turns a call's input and output gradient into rows. `linear.py`,
  `conv.py`, `attention.py`, `embedding.py` and `norm.py` subclass it, and `registry.py` picks the
  class for a module.
- A `Block` is one weight and its bias, with every layer that uses them. Its `Shape` lays the two
  out as one matrix, (group, output, input).
- `discovery.py` finds a net's blocks, and a `LayerIndex` keeps them up to date as the net changes.
"""

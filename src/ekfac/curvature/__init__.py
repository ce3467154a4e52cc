"""The tools for a trained net: `fit`, influence scores, the stored index and `Laplace`.

They all run the net over a loader, and differ in what they do with each example's gradient.

- `data/` turns a loader's batches into the net's arguments, and tracks the order of the examples.
- `passes/` runs the forward and backward passes, and checks what each batch means.
- `fit.py` averages the statistics (`means.py`) into a `Curvature` (`matrix.py`), which holds one
  `LayerCurvature` for each block (`parts.py`).
- `scores.py` has `influence` and `self_influence`. They score a loader with `influence/`, or
  gradients on disk with `index/`.
- `laplace/` turns a `Curvature` into a posterior over the weights.
"""

"""Running a trained net over batches, to get each example's own gradient.

1. `watching`, in `watch.py`, hooks the net's layers and puts it in `eval()`.
2. A `Sweep` makes a `Forward` for each batch. That holds the net's output and the layers' calls.
3. The sweep verifies that each example has a loss of its own (`loss_checks.py`), and finds the
   example that each of a layer's rows belongs to (`by_example.py`).
4. `Forward.recordings` runs the backward passes, and yields the `Rows` of each block. `ByExample`
   computes products of the examples' gradients from those.
"""

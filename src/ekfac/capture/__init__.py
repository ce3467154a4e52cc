"""Recording each layer's inputs and output gradients while the user's own loop runs.

The contract is that statistics describe exactly the passes that are in `.grad`. `FactorCollector`,
in `collector.py`, is the only entry point. Data flows like this:

1. `collector.arm` turns on the hooks of the layers that the coming step needs. `hooks.py` has the
   hook objects, and `model_hooks.py` those on the net as a whole.
2. In the forward pass the `Recorder` makes a `Call` for each layer, which only the graph holds.
3. When a backward pass ends, the `PassLog` keeps the calls whose weight's `.grad` it changed.
   `batch_size.py` counts their examples, and `accumulator.py` may reduce them to sums.
4. `collector.take` drops what `zero_grad` has cleared, agrees on counts with the other ranks
   (`ranks.py`), and returns a `Batch` for each block.

With `likelihood=`, the gradients come from a second backward pass (`side_pass.py`) on targets that
are drawn from the model (`sampled_fisher.py`). `meaning.py` lines the net's output up with its
labels and mask, and `likelihood.py` has the formulas. `checks.py` finds gradients that the hooks
miss, and `isolation.py` runs a net without changing it.
"""

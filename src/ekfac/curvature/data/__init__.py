"""Reading users' loaders.

`batches.py` turns each thing that a loader yields into a `LoaderBatch`: the net's arguments and the
loss's target, on the net's device. It can also cut a few examples out of one. `order.py` works out
which column of a result each example belongs in, and refuses a loader that shuffles.
"""

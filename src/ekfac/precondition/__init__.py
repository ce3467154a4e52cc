"""The preconditioners `KFAC` and `EKFAC`, which rewrite `.grad` in front of any optimiser.

`preconditioner.py` has the public classes. Each is a thin front for an `Estimator`, which keeps one
state for each block of the net. The states, in `states/`, hold the mathematics of each method. A
step flows through these files:

1. `estimator.py` takes the recorded passes from the collector, and `checks.py` and `scaling.py`
   look for mistakes in the training loop.
2. `refresh.py` has each state measure its batch, and decompose its factors if that is due.
3. `solve.py` reads the gradients as matrices, has the states solve, and writes the results back.

`saving.py` saves and loads, and `report.py` builds `summary()` and `stats()`.
"""

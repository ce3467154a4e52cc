"""AutoKFAC: an optimiser that preconditions each weight matrix, from its gradients alone.

`docs/how-autokfac-works.md` explains the method, and `docs/reference_autokfac.py` is a plain
version of it without the batching. A step flows through these files:

- `optimizer.py` implements torch's optimiser API, and `state.py` defines what it holds.
- `run.py` does the host's part: it notices changes, counts the steps and decides when to refresh.
- `buckets.py` packs the state of like parameters into stacks, so that one kernel serves many. Its
  `Plan` holds all the stacks.
- `step_size.py` turns the groups' options and the measured statistics into each parameter's rate.
- `update.py` moves the weights. It runs at every step, and never synchronises with the host.
- `refresh.py` runs ever less often. It updates the eigenbases and the trust region.
- `sharding.py` divides the work among ranks when the state is sharded.

If the optimiser is given the net, `model.py` reads it and `averaging.py` keeps a weight average.
`checkpoint.py` saves and loads, and `report.py` builds `summary()` and `stats()`.
"""

"""The models, data and losses that the benchmarks run. `catalog.py` lists those of the race."""

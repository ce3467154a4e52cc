"""Migrations from the formats that earlier releases saved.

Each converts an old state into the current format before any other code sees it, so that no other
package knows an old layout. `autokfac.py` converts optimiser states, `curvature.py` those of the
curvature tools, and `pickles.py` whole pickled objects. `tests/fixtures/` has a sample of each.
"""

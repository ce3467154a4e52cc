"""An index: each training example's gradient on disk, compressed to a few thousand bytes.

To build one, `plan.py` divides an example's bytes among the layers. `codes.py` projects a layer's
gradient onto the directions that matter most, and quantises the result. A `Sketch` does that for
all layers, and `building.py` writes the records that `files.py` defines. `sameness.py` verifies
that a resumed build or an append has the same data and loss.

To query one, `search.py` projects the queries in the same way and reads through the records.
`index.py` has the public class.
"""

from ekfac.curvature.index.index import Index

__all__ = ["Index"]

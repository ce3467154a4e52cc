"""The training examples' gradients on disk, in a few thousand bytes each."""

from ekfac.curvature.index.index import Index

__all__ = ["Index"]

"""KFAC and EKFAC: the preconditioners, which rewrite `.grad`."""

"""A race between SGD, EKFAC and AutoKFAC on real digits: `python -m ekfac.demo`."""

"""A race between SGD, AdamW, EKFAC and AutoKFAC on real digits: `python -m ekfac.demo`."""

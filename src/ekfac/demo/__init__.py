"""A race between SGD, AdamW, EKFAC and AutoKFAC on real digits: `python -m ekfac.demo`.

`__main__.py` checks the arguments and the extra packages, and `race.py` trains and reports.
"""

"""Support for Lightning's and Hugging Face's trainers. Each needs its optional extra.

Each offers a way to use `AutoKFAC`, which makes the trainer evaluate and save the weight average,
and a `PreconditionerCallback` for `KFAC` and `EKFAC`. `driver.py` has what the two modules share.
"""

"""The optimiser `AutoKFAC`, in `autokfac/`, and the sampler `SGLD`, in `sgld.py`.

Both are `torch.optim.Optimizer`s, and `common.py` has what they share. `AutoKFAC` estimates its
curvature from gradients alone, while `SGLD` takes it from a `KFAC` or an `EKFAC`.
"""

from ekfac.optim.autokfac.optimizer import AutoKFAC
from ekfac.optim.sgld import SGLD

__all__ = ["SGLD", "AutoKFAC"]

# As in the package's root, this keeps pickles independent of the files' names.
AutoKFAC.__module__ = SGLD.__module__ = __name__

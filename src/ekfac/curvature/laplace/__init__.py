"""The Laplace approximation: a posterior around trained weights, and calibrated predictions.

`laplace.py` has the public class, which holds an immutable `Posterior`.

1. `fitting.py` sweeps the training data for the curvature and the losses.
2. `tuning.py` chooses the prior and the noise by maximising the marginal likelihood
   (`evidence.py`), and then calibrates them.
3. `linearised.py` computes the predictive variances. `prediction.py` adds a fast path for a
   posterior over the last layer, and gradients with respect to the inputs.
"""

from ekfac.curvature.laplace.laplace import Laplace

__all__ = ["Laplace"]

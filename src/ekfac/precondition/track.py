"""The switch that says whether passes are recorded."""

from collections.abc import Iterator
from contextlib import contextmanager

from ekfac.precondition.estimator import Estimator


class Track:
    """`enable()`, `disable()`, and `with track():` to turn it on for a block. It starts on."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator

    def enable(self) -> None:
        self._estimator.track(True)

    def disable(self) -> None:
        self._estimator.track(False)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        before = bool(self)
        self._estimator.track(True)
        try:
            yield
        finally:
            self._estimator.track(before)

    def __bool__(self) -> bool:
        return self._estimator.tracking

"""Running a few of a batch's examples on their own, for what its shapes do not show."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ekfac.capture.preserving import restoring
from ekfac.curvature.forward import Forward
from ekfac.curvature.watch import Watch

# A pass of some of a batch's examples. None if the net or the loss cannot take a part.
Trial = Callable[[Sequence[int]], Forward | None]

FEW = 8


@contextmanager
def trying(watch: Watch, whole: Forward) -> Iterator[Trial]:
    item, objective, meaning, total = whole.item, whole.objective, whole.meaning, whole.examples

    def run(examples: Sequence[int]) -> Forward | None:
        if whole.is_sideways or (part := item.part(examples, total)) is None:
            return None
        try:
            forward = Forward(watch, part, objective, meaning)
            fits = forward.examples == len(examples)
            return forward if fits and forward.has_each_loss >= whole.has_each_loss else None
        except Exception:  # the whole batch ran, so the fault is in the way that it was cut
            return None

    with restoring(watch.net, watch.index.device):
        yield run

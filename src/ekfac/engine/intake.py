"""The passes that are in `.grad`, as a step takes them in."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from ekfac.capture.batch import Recording
from ekfac.capture.ledger import Ledger
from ekfac.distributed import local
from ekfac.engine.diagnostics import Diagnostics
from ekfac.engine.folding import Folder
from ekfac.layers.block import Block
from ekfac.linalg.precision import fullness, has_room, read_together
from ekfac.options import Settings
from ekfac.states.life_cycle import Latest


class Intake(NamedTuple):
    """What this rank has for a step."""

    recording: Recording
    rows: dict[Block, tuple[float, ...]]  # output rows and input rows, without padding
    finite: bool


def take_in(
    folder: Folder, blocks: list[Block], gradients: Iterable[Tensor], diagnostics: Diagnostics
) -> Intake:
    """As a rule it waits for the device once."""
    ledger = folder.ledger

    def is_usable(block: Block) -> bool:
        """Whether every call of the block that is in `.grad` was recorded and is unharmed."""
        calls = ledger.calls(block)
        if any(call.x is not None and not call.intact for call in calls):
            diagnostics.overwritten_input(block)
        return bool(calls) and all(call.intact for call in calls)

    def recorded() -> Recording:
        usable = filter(is_usable, blocks if ledger.passes else ())
        return Recording(ledger.passes, usable, folder.earlier())

    ledger.forget_removed()
    recording, calls, own = recorded(), ledger.size, gradient_fullness(gradients)
    values = ledger.settle([*own, *recording.questions()])
    finite, answers = has_room(values[: len(own)]), values[len(own) :]
    if ledger.size != calls:  # the answers were for passes that are gone, too
        recording = recorded()
        answers = read_together(recording.questions())
    rows, has_sums = recording.answered(answers)
    return Intake(recording, rows, finite and has_sums)


def lacks_samples(ledger: Ledger, recording: Recording) -> bool:
    calls = (call for block in recording.rows for call in ledger.calls(block))
    return any(call.sampled is None and not call.folded for call in calls)


def gradient_fullness(gradients: Iterable[Tensor]) -> list[Tensor]:
    return fullness(g.coalesce().values() if g.is_sparse else local(g) for g in gradients)


def gain_of(settings: Settings, examples_per_rank: float) -> float:
    """What turns an output gradient of the training loss into that of an example's own."""
    scale = 1.0 if settings.scaler is None else settings.scaler.get_scale()
    return (examples_per_rank if settings.loss_reduction == "mean" else 1.0) / scale


def latest(ledger: Ledger, block: Block, settings: Settings) -> Latest | None:
    call, shape = ledger.latest(block), block.shape
    if call is None or call.x is None or call.gradient is None or shape is None:
        return None
    rows = call.gradient.numel() // (shape.groups * shape.outputs)
    gain = 1 if settings.likelihood else gain_of(settings, ledger.examples)
    examples = next(p.measured for p in ledger.passes if p.token is call.owner)
    return Latest(call.x, call.gradient, gain, rows / max(examples, 1))

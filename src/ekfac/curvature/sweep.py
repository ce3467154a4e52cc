"""Running a net over a loader, to take means of statistics over all of its examples."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ekfac.capture.batch import Batch, Counts, Recording
from ekfac.capture.likelihood import checked_loss, generator_for, sampled_loss
from ekfac.curvature.progress import with_progress
from ekfac.engine.estimator import Estimator
from ekfac.engine.pooling import pool
from ekfac.engine.refresh import Measured
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision, has_room, read_together
from ekfac.options import Likelihood


@dataclass(frozen=True)
class Sweep:
    """A loader and its loss. Every run over it draws the same targets."""

    estimator: Estimator
    loader: Iterable[Any]
    loss_fn: Any
    likelihood: Likelihood | None
    seed: int
    progress: bool

    def batches(self, label: str) -> Iterator[tuple[int, dict[Block, Batch]]]:
        """For each finite item of the loader, its examples and each block's batch of plain sums."""
        generator = generator_for(self.seed, self.estimator.device)
        for item in with_progress(self.loader, label) if self.progress else self.loader:
            recording = self.estimator.record(partial(self._loss, item, generator))
            if not has_room(read_together(recording.fullness())):
                warnings.warn("fit() left out a batch that was not finite", RuntimeWarning, 2)
                continue
            examples = recording.examples
            gain = examples if self.likelihood is None else 1
            batches = {block: recording.batch(block, Counts(), gain) for block in recording.rows}
            del recording  # so that the caller can let go of each layer's activations in turn
            yield examples, batches

    def means(
        self, label: str, measure: Callable[[Block, Batch], dict[str, Tensor]]
    ) -> tuple[Measured, dict[Block, Counts]]:
        """This rank's part of the means of `measure`, and the counts over all ranks."""
        estimator = self.estimator
        sums: Measured = {}
        examples, rows = 0, {block: [0, 0] for block in estimator.blocks}
        for size, batches in self.batches(label):
            examples += size
            with full_precision(estimator.device):
                for block in list(batches):
                    batch = batches.pop(block)
                    for side, count in enumerate(batch.rows.counts()):
                        rows[block][side] += count
                    measured = measure(block, batch)
                    for name, total in sums.get(block, {}).items():
                        measured[name] += total
                    sums[block] = measured
        counts = pool(estimator.join(), estimator.blocks, examples, examples, rows).counts
        # A rank that never called a layer adds zeros.
        empty = partial(Recording([], ()).batch, counts=Counts(), gain=1)
        means = {block: sums.get(block) or measure(block, empty(block)) for block in counts}
        for block, measured in means.items():
            for name, total in measured.items():
                total /= counts[block].divisor(name)
        return means, counts

    @torch.enable_grad()
    def _loss(self, item: Any, generator: torch.Generator) -> Tensor:
        net, item = self.estimator.net, _to_device(item, self.estimator.device)
        if isinstance(item, Mapping):
            output, target = net(**item), item
        elif isinstance(item, tuple | list) and len(item) == 2:
            output, target = net(item[0]), item[1]
        else:
            raise TypeError(f"loader must yield pairs or mappings, not {type(item).__name__}")
        if self.likelihood is None:
            return checked_loss(self.loss_fn(output, target), "loss_fn")
        return sampled_loss(self.likelihood, output, generator)


@contextmanager
def undisturbed(net: nn.Module) -> Iterator[None]:
    """Runs the net in eval(), and then puts back its modes and any buffer that moved anyway."""
    modes = {module: module.training for module in net.modules()}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modes
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    dropouts = {module: module.dropout for module in modes if isinstance(module, nn.RNNBase)}
    net.eval()
    for recurrent in dropouts:  # cuDNN refuses their backward pass in eval()
        recurrent.training, recurrent.dropout = True, 0.0
    try:
        # Compiled graphs would not see our hooks, which are new.
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for recurrent, dropout in dropouts.items():
            recurrent.dropout = dropout
        for module, training in modes.items():
            module.training = training
        for module, name, buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.detach().copy_(before)
            setattr(module, name, buffer)


def _to_device(item: Any, device: torch.device) -> Any:
    if isinstance(item, Tensor):
        return item.to(device)
    if isinstance(item, Mapping):
        return {key: _to_device(value, device) for key, value in item.items()}
    if type(item) in (tuple, list):
        return type(item)(_to_device(value, device) for value in item)
    return item

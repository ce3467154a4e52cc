"""What the device keeps track of between refreshes, so that the host need not ask."""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.capture.hooks import outside_graphs
from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import device_of, local
from ekfac.layers.block import Block
from ekfac.optim.autokfac.average import RECENCY
from ekfac.optim.autokfac.buckets import Bucket
from ekfac.optim.autokfac.direction import Readings
from ekfac.optim.autokfac.step_size import Cosines, warm_up_and_decay


class Tick(NamedTuple):
    """A step's scalars that follow from its number. Both are 0 if it is masked."""

    schedule: Tensor
    recency: Tensor  # its weight in the running means


class Reading(NamedTuple):
    """`Readings` of a block as a whole."""

    gradient_norm: float
    momentum_norm: float
    length: float
    slope: float


class Monitor:
    """Counts the steps that are finite, and adds up how far their gradients agree with the momenta.

    Attributes:
        cosines: `Cosines`, as a vector.
        age: The updates in the running mean.
        sums: The `column_sums` of the weights, as the optimiser left them.
        largest: Since it was last zeroed, each parameter's largest norm of a gradient.
    """

    def __init__(
        self, buckets: Sequence[Bucket], ranks: RankGroup, steps: int, age: int, cosines: Cosines
    ) -> None:
        self._buckets, self._ranks = buckets, ranks
        self.parameters = [tensor for bucket in buckets for tensor in bucket.tensors]
        self.device = device_of(self.parameters[0]) if buckets else torch.device("cpu")
        types = {bucket.dtype.to_real() for bucket in buckets}
        dtype = torch.float64 if torch.float64 in types else torch.float32
        self._limit = torch.finfo(torch.float32 if torch.float32 in types else dtype).max ** 0.5
        self.true = torch.ones((), dtype=torch.bool, device=self.device)
        self._counts = torch.tensor([steps, age], device=self.device)
        self.steps, self.age = self._counts.unbind()
        self._has_shards = any(bucket.is_sharded for bucket in buckets)
        self.sums = self.sums_now()
        self.cosines = torch.tensor(cosines, dtype=dtype, device=self.device)
        self._powers = self.cosines.new_tensor([1, 2, 0])
        self.largest = self.cosines.new_zeros(len(self.parameters))

        members = [member for bucket in buckets for member in bucket.members]
        self._blocks = [(m, block, form.shape.groups) for m in members for block, form in m.blocks]
        owners = [member.owner for member, _, groups in self._blocks for _ in range(groups)]
        solved = [place for place, owner in enumerate(owners) if owner in (None, ranks.rank)]
        self._solved = torch.tensor(solved, dtype=torch.long, device=self.device)
        # Where every rank solves for itself, the sum over the ranks has to become a mean.
        self._copies = self.cosines.new_tensor([ranks.size if o is None else 1 for o in owners])
        self._readings = self.cosines.new_zeros(len(Readings._fields), len(owners))
        self._weights = self.cosines.new_zeros(len(owners))
        self._absent: Collection[Tensor] | None = None

    def write_weights(self, absent: Collection[Tensor]) -> None:
        """Each block that has a gradient counts alike."""
        if self._absent is not None and set(map(id, absent)) == set(map(id, self._absent)):
            return
        self._absent = absent = set(absent)
        present = [member for member, _, _ in self._blocks if member.tensor not in absent]
        weights = [
            0 if member.tensor in absent else 1 / len(present) / groups
            for member, _, groups in self._blocks
            for _ in range(groups)
        ]
        host = torch.tensor(weights, dtype=self._weights.dtype, device="cpu")
        self._weights.copy_(host, non_blocking=True)

    def all_finite(self, gradients: Sequence[list[Tensor]]) -> Tensor:
        """Whether there is room for the gradients' squares, on every rank."""
        found: list[Tensor] = []
        for bucket, parts in zip(self._buckets, gradients, strict=True):
            parts = list(map(local, parts)) if bucket.is_sharded else parts
            norms = torch._foreach_norm(parts, 2, dtype=bucket.dtype)
            found += norms if bucket.device == self.device else torch.stack(norms).to(self.device)
        each = torch.stack(found)
        torch.maximum(self.largest, each, out=self.largest)
        finite = torch.linalg.vector_norm(each) < self._limit
        return finite if self._ranks.size == 1 else self._summed((~finite).float()) == 0

    def tick(self, finite: Tensor) -> Tick:
        step, age = self._counts.add_(finite).to(self.cosines.dtype).unbind()
        return Tick(warm_up_and_decay(step) * finite, finite / (age / RECENCY).clamp_(min=1))

    def sums_now(self) -> Tensor:
        found = (bucket.sums_now() for bucket in self._buckets)
        return self._joined([sums for sums in found if sums is not None])

    def look_for_edits(self, sums: list[tuple[Tensor, Tensor]]) -> None:
        """Takes each bucket's from before and after a step. An edit empties the mean."""
        edited = (self._joined([before for before, _ in sums]) != self.sums).any()
        if self._has_shards:
            edited = self._summed(edited.float()) > 0
        self._counts[1].masked_fill_(edited, 0)
        self.sums.copy_(self._joined([after for _, after in sums]))

    def _joined(self, sums: list[Tensor]) -> Tensor:
        return torch.cat([each.to(self.device) for each in sums] or [self.true[None]])

    def note(self, readings: Sequence[Readings], finite: Tensor, listens: bool) -> None:
        """Takes this rank's readings of an update, in the order of the buckets."""
        if self._blocks:
            new = self._pooled(readings, self._readings)
            torch.where(finite, new, self._readings, out=self._readings)
            if listens:
                self._add_cosine(self._readings, finite)

    def listen(self, comparisons: Sequence[Sequence[Tensor]], finite: Tensor) -> None:
        """Takes what `compare` gave for the first batch after an update."""
        self._add_cosine(self._pooled(comparisons, self._readings[:3]), finite)

    def _pooled(self, mine: Sequence[Sequence[Tensor]], like: Tensor) -> Tensor:
        parts = [torch.stack(list(each)).to(like) for each in mine]
        new = parts[0] if len(parts) == 1 else torch.cat([like[:, :0], *parts], 1)
        if self._ranks.size == 1:
            return new
        placed = torch.zeros_like(like).index_copy_(1, self._solved, new)
        return self._summed(placed) / self._copies  # every rank goes by all the readings

    def _add_cosine(self, readings: Tensor, finite: Tensor) -> None:
        gradient_norm, momentum_norm, overlap = readings.unbind()[:3]
        # A norm can underflow where the product with a larger tensor does not.
        lengths = (gradient_norm * momentum_norm).clamp_(min=torch.finfo(overlap.dtype).tiny)
        cosine = (overlap / lengths).clamp_(-1, 1).dot(self._weights)
        self.cosines.addcmul_(cosine**self._powers, finite)

    @outside_graphs
    def _summed(self, tensor: Tensor) -> Tensor:
        self._ranks.add([tensor])
        return tensor

    def read(self) -> dict[Block, Reading]:
        """The last update's, of the blocks that had a gradient. It waits for the device."""
        gradient, momentum, _, length, slope = self._readings.tolist()
        ends = accumulate(groups for _, _, groups in self._blocks)
        return {
            block: Reading(
                math.hypot(*gradient[own]),
                math.hypot(*momentum[own]),
                math.hypot(*length[own]),
                sum(slope[own]),
            )
            for (member, block, groups), end in zip(self._blocks, ends, strict=True)
            for own in [slice(end - groups, end)]
            if member.tensor not in (self._absent or ())
        }

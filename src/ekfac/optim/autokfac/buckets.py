"""Stacks of like parameters, which are laid out once and serve until something changes.

The state of a stack's parameters lies side by side in one allocation for each key, and
`optimizer.state` holds the parts. Nothing else holds that memory: each step rebuilds the stacked
views from the entries. So moving the state to the CPU frees the device.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from ekfac._torch import foreach_copy_, foreach_norm
from ekfac.distributed.shards import as_shard, device_of, is_sharded, local, placed_like
from ekfac.linalg.batching import DeviceNumbers, bins
from ekfac.linalg.eigenbasis import Basis, leading_count
from ekfac.linalg.noise import probes
from ekfac.linalg.precision import min_norm, working_dtype
from ekfac.linalg.products import fastest_dtype
from ekfac.optim.autokfac import step_size
from ekfac.optim.autokfac.sharding import ShardExchange, Sharding, all_reduced
from ekfac.optim.autokfac.state import MATRIX, SIDES, Scalars, matrix_shape, rule_of
from ekfac.optim.common import Entry, Group
from ekfac.options import Settings

# The most elements that a rank works on in one stack. A step makes about three temporaries of this
# size. A CPU gains nothing from larger ones, and an accelerator needs them to be kept busy.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 5 * 2**20, 2**26
# Newton-Schulz costs O(shorter side) for each weight. Beyond this side, that outweighs the passes
# of a small batch, and only the largest singular values are lowered.
_WIDEST_NEWTON_SCHULZ = 128
_GRAD = attrgetter("grad")
_DECAY = step_size.GroupOptions._fields.index("decay")


class Member(NamedTuple):
    """A parameter that is being trained, with its state and the index of its group."""

    parameter: Tensor
    entry: Entry
    group: int

    @property
    def is_matrix(self) -> bool:
        return rule_of(self.entry) == MATRIX


class MatrixCurvature(NamedTuple):
    """The second moments, (count, rows, columns), and the eigenbases of some whole matrices.

    Attributes:
        matmul_dtype: The dtype of the products that compute the direction.
        probes: The random vectors that find the largest singular values, or None for Newton-Schulz.
    """

    square: Tensor
    bases: list[Basis]
    matmul_dtype: torch.dtype
    probes: Tensor | None

    def observe(self, matrices: Tensor, taken: Tensor) -> tuple[Tensor, Tensor]:
        """Scales matrices to unit norm, adds them to the factors, and returns them rotated.

        The scaling makes the curvature independent of the scale of the loss. It overwrites
        `matrices`, and those whose `taken` is 0 become zeros. The result comes twice: in
        `matmul_dtype`, and in the dtype of the state. The two may be one tensor.
        """
        norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
        rotated = matrices.mul_(taken / norms.clamp_(min=min_norm(norms.dtype)))
        rotated = rotated.to(self.matmul_dtype)
        for basis in self.bases:
            rotated = basis.rotate(rotated)
        # In bfloat16, the factors' rounding errors would choose the basis of the weak directions.
        precise = rotated if rotated.dtype == matrices.dtype else matrices.copy_(rotated)
        for basis in self.bases:
            basis.observe(precise)
        return rotated, precise


class StepTensors(NamedTuple):
    """The tensors that one step works on.

    Attributes:
        gradients: One for each member of the plan. Zeros stand in for those that are None.
        scalars: The members' `Scalars`, (field, member).
        packed: For each stack, its state by key, as (parameters, local elements).
    """

    gradients: list[Tensor]
    scalars: Tensor
    packed: list[dict[str, Tensor]]


def load_of(tensor: Tensor) -> float:
    """Returns the fraction of a full stack that a tensor takes."""
    return tensor.numel() / (_CPU_ELEMENTS if tensor.is_cpu else _ACCELERATOR_ELEMENTS)


def pack(entries: Sequence[Entry], key: str, like: Tensor) -> None:
    """Moves one tensor of each entry into a common allocation, in the working dtype of `like`."""
    parts = [local(entry[key]).to(like.device, working_dtype(like.dtype)) for entry in entries]
    flat = torch.cat([part.reshape(-1) for part in parts])
    pieces = flat.split([part.numel() for part in parts])
    for entry, part, new in zip(entries, parts, pieces, strict=True):
        entry[key] = as_shard(new.view(part.shape).detach(), entry[key])


def unpack(first: Tensor, rows: int, columns: int) -> Tensor:
    """Returns what `pack` has laid out from `first` on, as (rows, columns) real numbers."""
    return _as_real(local(first).as_strided((rows, columns), (columns, 1)))


def _as_real(rows: Tensor) -> Tensor:
    """Reads each complex number as two real ones, as AdamW does."""
    return torch.view_as_real(rows).flatten(1) if rows.is_complex() else rows


class ParameterStack:
    """Parameters with one shape, dtype, device and rule, which one set of kernels serves.

    Attributes:
        places: The parameters' positions among the plan's members.
        matrix: The `matrix_shape` of each parameter, or None if they take Adam's step.
        has_extra_decay: Whether any of them has the weight decay that `steps_per_epoch` turns on.
    """

    def __init__(self, places: list[int], groups: Sequence[Group], plan: "Plan") -> None:
        self.places, own = places, [plan.members[place] for place in places]
        self.parameters, self._entries = [m.parameter for m in own], [m.entry for m in own]
        first, entry = self.parameters[0], self._entries[0]
        self.matrix = matrix_shape(first) if own[0].is_matrix else None
        self.has_extra_decay = bool(self.matrix) and any(
            groups[m.group]["steps_per_epoch"] for m in own
        )
        self._is_sharded, self._shape = is_sharded(first), local(first).shape

        curvature_keys = [key for key in entry if key.startswith((*SIDES, "square"))]
        used = curvature_keys if self.matrix else ["square", "max_square"]
        keys = [key for key in ("momentum", "master", *used) if key in entry]
        for member in own:
            plan.sharding.place(member.entry, member.parameter)
        for key in keys:
            pack(self._entries, key, first)
        self._elements = {key: local(entry[key]).numel() for key in keys}

        self._exchange, device = None, device_of(first)
        if self.matrix:
            like = torch.empty((), dtype=working_dtype(first.dtype), device=device)
            # float16 has too little range for a Gram matrix that is not yet normalised.
            chosen = like.dtype if plan.matmul_dtype == torch.float16 else plan.matmul_dtype
            dtype = chosen or fastest_dtype(like.expand(len(places), *self.matrix))
            shorter = min(self.matrix[1:])
            drawn = probes(leading_count(shorter), self.matrix[1], dtype, device)
            self._products = dtype, drawn if shorter > _WIDEST_NEWTON_SCHULZ else None
            if is_sharded(entry["square"]):
                curvature = {key: entry[key] for key in curvature_keys}
                self._exchange = ShardExchange(plan.sharding, first, curvature, len(places))

    def packed(self) -> dict[str, Tensor]:
        """Returns the state by key, as views with shape (parameters, local elements)."""
        first, count = self._entries[0], len(self.places)
        return {key: unpack(first[key], count, size) for key, size in self._elements.items()}

    def gather(self, tensors: list[Tensor]) -> Tensor:
        """Returns the local parts of one tensor for each parameter, as (parameters, elements).

        The result is a view if that is possible.
        """
        parts = list(map(local, tensors)) if self._is_sharded else tensors
        stacked = torch.stack(parts) if len(parts) > 1 else parts[0]
        return _as_real(stacked.reshape(len(parts), math.prod(self._shape)).contiguous())

    def gradients(self, tensors: StepTensors) -> Tensor:
        """Gathers the stack's gradients, in the working dtype. They may be a view of `.grad`."""
        rows = self.gather([tensors.gradients[place] for place in self.places])
        return rows.to(torch.promote_types(rows.dtype, torch.float32))

    def scatter(self, rows: Tensor) -> None:
        """Writes (parameters, elements) into the parameters, unless it is a view of them."""
        parts = list(map(local, self.parameters)) if self._is_sharded else self.parameters
        if len(parts) > 1 or not parts[0].is_contiguous():
            rows = rows.view(parts[0].dtype) if parts[0].is_complex() else rows
            foreach_copy_(parts, rows.view(len(parts), *self._shape).unbind())

    def on_whole_matrices(
        self,
        function: Callable[[Tensor, MatrixCurvature, Tensor], Tensor],
        rows: Tensor,
        packed: Mapping[str, Tensor],
        numbers: Tensor,
        changes_bases: bool = False,
    ) -> Tensor:
        """Calls `function(matrices, curvature, numbers)`, and returns its result as rows.

        `numbers` has a row for each parameter, and reaches the function as (count, columns, 1).
        If the state is sharded, each matrix goes to one rank for the call, and the results come
        back. Every rank must then take part.
        """

        def call(rows: Tensor, state: Mapping[str, Tensor], numbers: Tensor) -> Tensor:
            assert self.matrix is not None
            each, *widths = self.matrix
            count = each * len(rows)
            bases = []
            for side, width in zip(SIDES, widths, strict=True):
                if f"{side}_vectors" in state:
                    vectors = state[f"{side}_vectors"].view(count, width, -1)
                    factor = state[f"{side}_factor"].view(count, width, -1)
                    bases.append(Basis(vectors, factor, side == "left"))
            curvature = MatrixCurvature(
                state["square"].view(count, *widths), bases, *self._products
            )
            numbers = numbers[:, None].expand(-1, each, -1).reshape(count, -1, 1)
            return function(rows.view(count, *widths), curvature, numbers).reshape(len(rows), -1)

        if self._exchange is None:
            return call(rows, packed, numbers)
        return self._exchange.run(call, rows, packed, numbers, changes_bases)


class Plan:
    """The stacks, and the numbers on the device that they step by.

    Attributes:
        members: The parameters that are being trained, in the optimiser's order.
        is_plain: Whether no parameter or state is a DTensor, or of any other tensor subclass.
        order, counts: The members' positions stack by stack, and the length of each stack.
        options: The members' `GroupOptions`, (field, member). The host writes it in place.
        last_step: Each member's rate, slope and gradient norm in the last step, for `stats()`.
        skipped: The number of steps that were not finite, since the host last took it.
        largest_norms: Each member's largest gradient norm in that time, to name the cause.
    """

    def __init__(self, members: list[Member], groups: Sequence[Group], settings: Settings) -> None:
        self.members, self.parameters = members, [member.parameter for member in members]
        self.sharding = sharding = Sharding(self.parameters, settings)
        self.matmul_dtype = settings.matmul_dtype
        dtypes = {working_dtype(parameter.dtype).to_real() for parameter in self.parameters}
        dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        like = torch.empty((), dtype=dtype, device=device_of(self.parameters[0]))
        # Below this total norm, no square of a gradient can overflow.
        self._largest_norm = min(torch.finfo(each).max for each in dtypes) ** 0.5

        def kind(place: int) -> Hashable:
            parameter, _, group = member = members[place]
            layout = parameter.shape, parameter.dtype, parameter.device
            split = [getattr(parameter, name, None) for name in ("device_mesh", "placements")]
            return layout, *split, member.is_matrix, groups[group]["amsgrad"]

        # Ranks must agree on the stacks, so the load comes from a shape that they all know.
        shared = sharding.ranks.size
        stacks = bins(range(len(members)), kind, lambda i: load_of(self.parameters[i]) / shared)
        self.stacks = [ParameterStack(places, groups, self) for places in stacks]
        self.counts = list(map(len, stacks))
        self.order = torch.tensor(list(chain.from_iterable(stacks)), device=like.device)
        self._inverse_order = self.order.argsort()

        rows = [torch.stack([m.entry[key].to(like) for m in members]) for key in Scalars._fields]
        table = torch.stack(rows)
        for key, row in zip(Scalars._fields, table, strict=True):
            for member, value in zip(members, row, strict=True):
                member.entry[key] = value.detach()

        self.is_plain = shared == 1 and set(map(type, self.parameters)) <= {Tensor, Parameter}
        self._copy_fractions = sharding.copy_fractions(self.parameters, like)
        self.group_weights, fields = weights_by_group(groups), len(step_size.GroupOptions._fields)
        self.options = like.new_zeros(fields, len(members))
        self._group_options = DeviceNumbers(like.new_zeros(2 * len(groups), fields))
        self._has_gradient = DeviceNumbers(like.new_zeros(len(members)))
        self._rows = self.order.new_tensor([2 * m.group + m.is_matrix for m in members])
        self.last_step = like.new_zeros(3, len(members))
        self.skipped, self.largest_norms = like.new_zeros(()), like.new_zeros(len(members))
        self.absent: list[int] = []

    def tensors(self) -> StepTensors:
        """Collects what a step works on, and records which gradients are `absent`."""
        gradients = list(map(_GRAD, self.parameters))
        self.absent = [place for place, gradient in enumerate(gradients) if gradient is None]
        for place in self.absent:
            gradients[place] = torch.zeros_like(self.parameters[place])
        if not self.is_plain:
            gradients = list(map(placed_like, gradients, self.parameters))
        return StepTensors(
            [gradient.to_dense() if gradient.is_sparse else gradient for gradient in gradients],
            unpack(self.members[0].entry["step"], len(Scalars._fields), len(self.members)),
            [stack.packed() for stack in self.stacks],
        )

    def send_options(self, groups: Sequence[Group], step: int) -> None:
        """Writes the options of the coming step to the device, without a host sync."""
        step_size.track_peaks(groups)
        found = step_size.group_options(groups, self.group_weights, step)
        has_gradient = [1.0] * len(self.members)
        for place in self.absent:
            has_gradient[place] = 0.0
        are_new = self._group_options.set(list(chain(*found))), self._has_gradient.set(has_gradient)
        if any(are_new):
            torch.index_select(self._group_options.tensor.T, 1, self._rows, out=self.options)
            # As in AdamW, a parameter without a gradient does not decay.
            self.options[_DECAY].mul_(self._has_gradient.tensor)

    def local_norms(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns the norm of this rank's part of one tensor for each member."""
        parts, found = tensors if self.is_plain else list(map(local, tensors)), []
        for stack in self.stacks:
            own = [parts[place] for place in stack.places]
            wide = torch.float32 if own[0].itemsize < 4 else None
            found.append(torch.stack(foreach_norm(own, 2, dtype=wide)))
        return self.joined(found)

    def gradient_norms(self, gradients: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Returns each gradient's norm, and whether all of them are finite."""
        norms = self.norms(self.local_norms(gradients))
        return norms, torch.linalg.vector_norm(norms) < self._largest_norm

    def joined(self, by_stack: Sequence[Tensor]) -> Tensor:
        """Joins one vector for each stack into a vector over the members."""
        parts = [part.to(self.options) for part in by_stack]
        return torch.cat(parts).index_select(0, self._inverse_order)

    def totals(self, local_sums: Tensor) -> Tensor:
        """Turns sums over this rank's part of each member into sums over the whole member."""
        copy_fractions = self._copy_fractions
        return (
            local_sums
            if copy_fractions is None
            else all_reduced(self.sharding.ranks, local_sums * copy_fractions)
        )

    def norms(self, local_norms: Tensor) -> Tensor:
        """Turns the norms of this rank's shards into the norms of the whole members."""
        return (
            local_norms
            if self._copy_fractions is None
            else self.totals(local_norms.square()).sqrt()
        )


def weights_by_group(groups: Sequence[Group]) -> list[int]:
    """Counts the trainable weights of each group. A lazy parameter has none yet."""
    return [
        sum(p.numel() for p in g["params"] if p.requires_grad and not is_lazy(p)) for g in groups
    ]

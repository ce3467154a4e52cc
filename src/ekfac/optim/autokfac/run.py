"""The host's part of a step: noticing changes, counting the steps, and deciding when to refresh.

Everything here can be rebuilt from the groups and the entries, except the weight average's mode and
checksums. An ordinary step only compares a few lists, and makes no host sync.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ekfac._torch import foreach_zero_
from ekfac.distributed.shards import local, refuse_deepspeed, refuse_fsdp1, refuse_partial
from ekfac.layers.discovery import without_wrappers
from ekfac.linalg import eigenbasis
from ekfac.linalg.precision import read_together
from ekfac.messages import NumericalWarning, listed, warn
from ekfac.optim.autokfac import refresh, state
from ekfac.optim.autokfac.averaging import WeightAverage
from ekfac.optim.autokfac.buckets import Member, Plan
from ekfac.optim.autokfac.model import Model, NetTensors
from ekfac.optim.autokfac.update import StepInputs
from ekfac.optim.common import Entry, members
from ekfac.options import Settings
from ekfac.skips import Skips

_PARAMS, _KIND = itemgetter("params"), itemgetter("amsgrad", "steps_per_epoch")
_GRAD, _REQUIRES_GRAD, _SHAPE = map(attrgetter, ("grad", "requires_grad", "shape"))

Norms = Iterable[tuple[Tensor, Tensor]]  # Parameters, each with the norm of its gradient.


@dataclass
class Run:
    """What an optimiser knows between steps. Its methods take the optimiser, and do not hold it.

    Attributes:
        average: The weight average. If one is loaded without a net, it lasts until the next step.
        saved_names: The names of the parameters in such an average.
        steps: The host's count. It includes steps that were masked as not finite, until `_settle`.
        settled_steps: The count when `_settle` last ran.
        layout: What `_identities` gave when the plan was made.
        waiting: The parameters that are not in the plan.
        captured: The plan and the absent gradients that a CUDA graph was made with.
    """

    settings: Settings
    model: Model | None
    wants_average: bool
    average: WeightAverage = field(default_factory=WeightAverage)
    saved_names: dict[Tensor, str] = field(default_factory=dict)
    plan: Plan | None = None
    steps: int = 0
    settled_steps: int = 0
    refreshes: int = 0
    skips: Skips = field(default_factory=Skips)
    layout: list[Any] = field(default_factory=list)
    waiting: list[Tensor] = field(default_factory=list)
    captured: tuple[Plan, list[int]] | None = None
    has_warned: bool = False

    @property
    def keeps_average(self) -> bool:
        return self.wants_average and self.model is not None

    @property
    def is_due(self) -> bool:
        """Whether the coming step is a refresh, as far as the host knows."""
        assert self.settings.update_freq is not None
        return eigenbasis.is_due(self.steps, self.settings.update_freq)

    def follow(self, optimizer: Optimizer) -> "Run":
        """Catches up with changes to the net."""
        if self.model is not None and self.model.follow(optimizer, self.settings):
            self.layout = []
        return self

    def prepare(self, optimizer: Optimizer) -> StepInputs | None:
        """Runs any refresh, and returns the step's inputs. It returns None if there is no step."""
        is_stale, groups = self.is_stale(optimizer), optimizer.param_groups
        is_due = (is_stale or self.is_due) and self._replan(optimizer, is_stale)
        work = self._work(self.plan) if self.plan else None
        if work is None or len(work.plan.absent) == len(work.plan.members):
            return None
        is_idle = False
        if is_due:
            norms, finite = work.plan.gradient_norms(work.tensors.gradients)
            is_bad, is_idle = map(bool, read_together([(~finite).float(), norms.max() == 0]))
            if is_bad:
                self._skip(optimizer, zip(work.plan.parameters, norms.cpu(), strict=True))
                return None
        work.plan.send_options(groups, self.steps + 1)
        if is_idle:  # All gradients are zero, so the weights only decay and nothing is counted.
            return work
        failed = refresh.refresh(work, norms, groups, not self.steps) if is_due else []
        self.steps, self.refreshes = self.steps + 1, self.refreshes + is_due
        if failed:
            names = listed("parameter", map(self.names(optimizer).__getitem__, failed))
            warn(f"the decomposition failed for {names}, so its last basis stays", NumericalWarning)
        return work

    def _skip(self, optimizer: Optimizer, norms: Norms, steps: int = 1, among: int = 0) -> None:
        """Counts steps that were not finite. If they were the first, they leave no state behind."""
        if not any(read_together([entry["step"] for entry in entries_of(optimizer).values()])):
            optimizer.state.clear()
            self.plan, self.average = None, WeightAverage()
        names = self.names(optimizer)
        self.skips.skipped([(names.get(p, ""), norm) for p, norm in norms], False, steps, among)

    def capture(self, optimizer: Optimizer) -> StepInputs:
        """Returns the work for a CUDA graph. Nothing is counted or sent, as it is not run yet."""
        if not all(group["capturable"] for group in optimizer.param_groups):
            raise RuntimeError(
                "step() is being captured in a CUDA graph: pass capturable=True, and call "
                "refresh() before each replay"
            )
        if self.plan is not None and not self.is_stale(optimizer):
            self.captured, work = (self.plan, self.plan.absent), self._work(self.plan)
            if self.plan.absent == self.captured[1]:
                return work
        self.captured = None
        raise RuntimeError(
            "a captured step must be like the one before it: take a step() outside the CUDA "
            "graph first, with gradients for the same parameters"
        )

    def _work(self, plan: Plan) -> StepInputs:
        average = self.average if self.keeps_average else None
        return StepInputs(plan, plan.tensors(), average, average.packed() if average else [])

    def is_stale(self, optimizer: Optimizer) -> bool:
        """Returns whether the plan has to be rebuilt. It makes no host sync."""
        newcomers = [gradient for gradient in map(_GRAD, self.waiting) if gradient is not None]
        return (
            not self.plan
            or bool(newcomers)
            or self._identities(optimizer, self.plan) != self.layout
        )

    def _identities(self, optimizer: Optimizer, plan: Plan) -> list[Any]:
        """Lists what the plan depends on. It runs at every step, so C does the looping."""
        groups = optimizer.param_groups
        entries = [*optimizer.state.values(), *self.average.buffers.values()]
        parameters = list(chain.from_iterable(map(_PARAMS, groups)))
        items = chain(plan.parameters, *map(dict.values, entries))
        tensors: Any = filter(Tensor.__instancecheck__, items)
        addresses = map(Tensor.data_ptr, tensors if plan.is_plain else map(local, tensors))
        layout = [*addresses, *map(id, parameters + entries), *map(_SHAPE, plan.parameters)]
        kinds = [*map(_REQUIRES_GRAD, parameters), *map(_KIND, groups)]
        return [layout, kinds, *map(len, map(_PARAMS, groups)), self.model and self.model.modes()]

    def _replan(self, optimizer: Optimizer, is_stale: bool) -> bool:
        """Brings the count of steps, the state and the plan up to date. It makes a host sync.

        Returns whether this step has to refresh.
        """
        self._settle(optimizer)
        live = self._live_members(optimizer) if is_stale or not self.plan else self.plan.members
        # A parameter that has just joined has yet to be measured.
        sizes = read_together([member.entry["size"] for member in live if is_stale])
        is_due = self.is_due or not all(sizes)
        for parameter, entry, _ in live:
            old = state.rule_of(entry)
            if (rule := self._rule(parameter, old, is_due)) != old:
                state.set_rule(entry, rule)
                is_stale = True
        if is_stale:
            self._build(optimizer, live)
        return is_due

    def _live_members(self, optimizer: Optimizer) -> list[Member]:
        """Returns the parameters that are being trained. Each joins with its first gradient."""
        groups, live = optimizer.param_groups, []
        places = {p: place for place, group in enumerate(groups) for p in group["params"]}
        refuse_fsdp1(places)
        refuse_partial(places)
        refuse_deepspeed(*places)
        for gone in optimizer.state.keys() - places.keys():
            del optimizer.state[gone]
        for parameter, place in places.items():
            entry = optimizer.state.get(parameter, {})
            if not self.keeps_average:
                entry.pop("average", None)
            if parameter.grad is not None or (entry and parameter.requires_grad):
                entry = state.completed(entry, parameter, groups[place], self.settings)
                entry["clock"] = torch.tensor(float(self.steps), device="cpu")
                optimizer.state[parameter] = entry
                live.append(Member(parameter, entry, place))
            else:  # Its views would keep the old stacks' memory alive.
                entry.update({k: t.clone() for k, t in entry.items() if isinstance(t, Tensor)})
        return live

    def _rule(self, parameter: Tensor, rule: int, is_due: bool) -> int:
        """Returns a parameter's rule. The net declares it, or else its first gradient shows it."""
        if self.model and parameter in self.model.reasons and state.matrix_shape(parameter):
            return state.ADAM if self.model.reasons[parameter] else state.MATRIX
        if rule != state.UNDECIDED or not is_due or parameter.grad is None:
            return rule
        return state.rule_by_gradient(parameter.grad)

    def _build(self, optimizer: Optimizer, live: list[Member]) -> None:
        """Makes a new plan, and lays out the weight average for it."""
        self.plan, planned = None, {member.parameter for member in live}
        self.waiting = [p for _, p in members(optimizer) if p not in planned]
        if not self.keeps_average:
            self.average, self.saved_names = WeightAverage(), {}
        if live:
            plan = Plan(live, optimizer.param_groups, self.settings)
            if self.keeps_average:
                self.average.bind(entries_of(optimizer), self.net_tensors(optimizer), plan)
            self.plan, self.layout = plan, self._identities(optimizer, plan)

    def counts(self, optimizer: Optimizer) -> tuple[int, int]:
        """Reads how many steps the device has taken, and how many it has newly skipped."""
        clocks = [entry["clock"] for entry in entries_of(optimizer).values() if "clock" in entry]
        if not clocks:
            return 0, 0
        behind = self.steps - torch.stack([clock.to(clocks[0]) for clock in clocks]).max()
        masked, skipped = read_together([behind, self.plan.skipped if self.plan else 0 * behind])
        return self.steps - round(masked), round(skipped)

    def _settle(self, optimizer: Optimizer) -> None:
        """Takes the masked steps out of the count, so that a bad batch costs just that batch."""
        self.steps, skipped = self.counts(optimizer)
        taken, self.settled_steps = max(self.steps - self.settled_steps, 0), self.steps
        if skipped and (plan := self.plan):
            norms = zip(plan.parameters, plan.largest_norms.to("cpu", copy=True), strict=True)
            foreach_zero_([plan.skipped, plan.largest_norms])
            self._skip(optimizer, norms, skipped, taken)
        else:
            self.skips.taken(taken)

    def names(self, optimizer: Optimizer) -> dict[Tensor, str]:
        """Names the groups' parameters: as the net does, as they were given, or by position."""
        groups, parameters = optimizer.param_groups, [p for _, p in members(optimizer)]
        given = [without_wrappers(name) for g in groups for name in g.get("param_names", ())]
        if len(set(given)) != len(parameters):
            given = list(map(str, range(len(parameters))))
        known = self.model.names if self.model else self.saved_names
        return {p: known.get(p) or name for p, name in zip(parameters, given, strict=True)}

    def net_tensors(self, optimizer: Optimizer) -> NetTensors:
        """Returns what the weight average has to stay consistent with."""
        names = self.names(optimizer)
        alone = NetTensors({name: parameter for parameter, name in names.items()}, is_whole=False)
        return self.model.tensors(names) if self.model else alone


def entries_of(optimizer: Optimizer) -> dict[Tensor, Entry]:
    """Returns the entry of each parameter that has one, in the groups' order."""
    return {p: optimizer.state[p] for _, p in members(optimizer) if optimizer.state.get(p)}

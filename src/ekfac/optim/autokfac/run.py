"""All that AutoKFAC knows beside torch's groups and entries, and which kind of step comes next."""

from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from typing import NamedTuple, cast

from torch import Tensor
from torch.optim import Optimizer

from ekfac.distributed.shards import is_sharded
from ekfac.layers.index import are_same
from ekfac.linalg.precision import read_together
from ekfac.optim import saving
from ekfac.optim.autokfac.average import Averages
from ekfac.optim.autokfac.factors import RunningFactors
from ekfac.optim.autokfac.guard import Guard
from ekfac.optim.autokfac.matrices import GroupIndex, MatrixBlock
from ekfac.optim.autokfac.membership import Membership
from ekfac.optim.autokfac.plan import Plan
from ekfac.optim.autokfac.running_statistics import Statistic, running_statistics
from ekfac.optim.autokfac.step_size import Cosines, Scales

_ENTRY = ("step", "momentum", "square", "max_square", "average", "master")  # all that one may have
_PARAMS = itemgetter("params")


class Capture(NamedTuple):
    """What a CUDA graph of the step was made with."""

    plan: Plan
    absent: list[list[int]]


@dataclass
class Run:
    """It does not hold the optimiser, whose last reference must take the hooks with it.

    Attributes:
        cosines: The monitor's, while there is no plan.
        table_rms: Of each lookup table at the last refresh, by name.
        held: The groups' parameters.
        waiting: Parameters whose next gradient calls for a refresh.
        ranks_differ: Whether their gradients did at the last refresh. Every step is one then,
            since nothing else would keep the ranks' plans alike.
    """

    factors: RunningFactors
    membership: Membership
    scales: Scales = field(default_factory=Scales)
    averages: Averages = field(default_factory=Averages)
    guard: Guard = field(default_factory=Guard)
    cosines: Cosines = field(default_factory=Cosines)
    table_rms: dict[str, float | None] = field(default_factory=dict)
    plan: Plan | None = None
    waiting: list[Tensor] = field(default_factory=list)
    ranks_differ: bool = False
    capture: Capture | None = None
    held: list[Tensor] = field(default_factory=list)
    _revision: int = 0
    _unsettled: int = 0  # the ordinary steps since the device was last asked

    def follow(self, optimizer: Optimizer) -> None:
        """Catches up with changes to the net and to the groups. It is quick if there are none."""
        factors, index = self.factors, self.factors.index
        factors.collector.follow()
        if self._revision == index.revision and are_same(_parameters(optimizer), self.held):
            return
        self.membership.follow(optimizer, index.net)
        if isinstance(index, GroupIndex):
            index.hold(optimizer.param_groups)
            factors.collector.follow()
        self.held, self._revision = _parameters(optimizer), index.revision
        held = set(self.held)
        for block in cast(list[MatrixBlock], index.blocks):
            block.in_a_group = block.weight in held
        for gone in optimizer.state.keys() - held:
            del optimizer.state[gone]
        self.name_entries(optimizer)
        if self.plan is not None:
            self.plan.is_outdated = True
        factors.arm()

    def add_group(self, optimizer: Optimizer) -> None:
        """A net that was found may turn out to be a part of a larger one."""
        old, groups = self.factors, optimizer.param_groups
        in_net = set(old.index.net.parameters())
        outside = {parameter for parameter in groups[-1]["params"] if parameter not in in_net}
        if isinstance(old.index, GroupIndex) and outside:
            index = GroupIndex(groups, old.settings)
            if not outside.isdisjoint(index.net.parameters()):
                self.settle()
                old.collector.close()
                self.factors = RunningFactors(index, old.settings, old.collector.sampler.seed)
                self.factors.carry_on(old)
                self.membership, self.held = Membership.of(index.net, False), []
        self.follow(optimizer)

    @property
    def is_replicated(self) -> bool:
        """Whether several ranks each hold the whole net, as under DDP."""
        return self.factors.ranks.size > 1 and not any(map(is_sharded, self.held))

    def statistics(self, lazy: bool = False) -> dict[str, Statistic]:
        return running_statistics(self.factors.index.net, set(self.held), lazy)

    def age(self) -> int:
        """Of the running mean, as far as the steps have seen. It waits for the device."""
        if self.plan is None or self.plan.monitor.age.is_meta:
            return self.averages.age
        return int(self.plan.monitor.age)

    def set_age(self, age: int) -> None:
        self.averages.age = age
        if self.plan is not None:
            self.plan.monitor.age.fill_(age)

    def name_entries(self, optimizer: Optimizer) -> None:
        saving.look_started(optimizer, _ENTRY)

    def needs_refresh(self, optimizer: Optimizer) -> bool:
        """Whether the coming step has to wait for the device. It does not wait to find out."""
        self.follow(optimizer)
        if self.plan is None or self.factors.is_refresh or self.ranks_differ:
            return True
        return self.plan.is_stale(optimizer) or self.has_newcomers()

    def has_newcomers(self) -> bool:
        return bool([parameter for parameter in self.waiting if parameter.grad is not None])

    def begin_update(self, optimizer: Optimizer, plan: Plan) -> None:
        """The host's part of an ordinary step."""
        factors = self.factors
        plan.write_scalars(optimizer.param_groups, self.scales, factors.stride, factors.steps + 1)
        if factors.collector.log.passes:  # of a layer that was armed, and then got no gradient
            factors.collector.log.clear()
        self._unsettled += 1
        factors.count()
        factors.stride.advance()
        if factors.is_refresh:
            factors.arm()

    def read(self) -> tuple[int, Cosines]:
        """How many of the steps that were counted the device has masked, and the cosines."""
        if self.plan is None or self.plan.monitor.steps.is_meta:
            return 0, self.cosines
        monitor = self.plan.monitor
        masked, *cosines = read_together([self.factors.steps - monitor.steps, monitor.cosines])
        return round(masked), Cosines(*cosines)

    def settle(self) -> None:
        """Takes the masked steps out of the count, so that a bad batch costs just that batch."""
        masked, self.cosines = self.read()
        self.factors.count(-masked)
        taken, self._unsettled = max(self._unsettled - masked, 0), 0
        skips = self.factors.collector.skips
        if masked <= 0 or self.plan is None:
            skips.taken(taken)
            return
        monitor = self.plan.monitor
        norms = dict(zip(monitor.parameters, monitor.largest.cpu().clone(), strict=True))
        monitor.largest.zero_()
        named = ((name, norms.get(p)) for name, p in self.factors.index.named_parameters())
        skips.skipped(named, steps=masked, among=taken)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(map(_PARAMS, optimizer.param_groups)))

"""AutoKFAC inside a pickle. A net that it was given goes along. One that it found does not."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ekfac.formats import autokfac as formats
from ekfac.formats.options import settings_of
from ekfac.layers.discovery import is_built
from ekfac.optim.autokfac import checkpoint, migration
from ekfac.optim.autokfac.average import Averages
from ekfac.optim.autokfac.edits import Seen
from ekfac.optim.autokfac.factors import RunningFactors
from ekfac.optim.autokfac.matrices import GroupIndex, MatrixIndex
from ekfac.optim.autokfac.membership import Membership
from ekfac.optim.autokfac.run import Run
from ekfac.optim.groups import Entry
from ekfac.store import saving as stores

_OF_PICKLES_ALONE = ("estimator", "names", "whole")


def pack(optimizer: Optimizer, run: Run) -> tuple[dict[Tensor, Entry], dict[str, Any]]:
    """torch's `state`, and the rest. Each view would take its whole buffer along."""

    def copied(entry: Entry) -> Entry:
        return {key: item.clone() if torch.is_tensor(item) else item for key, item in entry.items()}

    entries = checkpoint.entries_of(optimizer, run)
    state = {p: copied(entry or optimizer.state[p]) for p, entry in entries.items()}
    factors, rest = checkpoint.shared_of(optimizer, run)
    store, is_found = stores.pack(run.factors, factors), isinstance(run.factors.index, GroupIndex)
    return defaultdict(dict, state), rest | {
        "estimator": store | {"net": None} if is_found else store,
        "names": None if is_found else run.membership.names,
        "whole": run.membership.trains_all,
    }


class Unpickled:
    """A run that waits for its net, which may come later in the same pickle."""

    def __init__(self, optimizer: Optimizer, packed: dict[str, Any]) -> None:
        self._is_old = formats.is_old(packed["estimator"]["state"])
        if self._is_old:
            packed = formats.upgraded_pickle(packed, vars(optimizer), migration.old_pace)
        self._packed, self._store = packed, packed["estimator"]
        self._settings, self._index = settings_of(self._store["options"]), None
        if (net := self._store["net"]) is not None:
            self._factors = stores.unpack(self._store, partial(_on_given_net, self._store))
            self.is_ready = is_built(net)
            return
        index = self._find(optimizer)
        order = migration.order_of(optimizer, index)
        is_whole = order == packed["order"] or not (packed["order"] or index.has_loose_parameters)
        self.is_ready, self._index = is_whole, index if is_whole else None

    def shared(self) -> dict[str, Any] | None:
        """That of `state_dict()`, if the run's net may never come."""
        if self._store["net"] is not None or self._is_old or not self._store["state"]["steps"]:
            return None
        rest = {key: item for key, item in self._packed.items() if key not in _OF_PICKLES_ALONE}
        return self._store["state"] | rest

    def run(self, optimizer: Optimizer) -> Run:
        packed, had_net = self._packed, self._store["net"] is not None
        factors, packed = (self._factors(), packed) if had_net else self._on_found_net(optimizer)
        membership = Membership.of(factors.index.net, packed["whole"])
        membership.names = packed["names"] or membership.names
        run = Run(factors, membership)
        run.averages = Averages(
            *(packed["evaluating"], packed["buffers"], packed["age"]),
            *(Seen.read("the pickle", packed["seen"]), packed["last_stray"]),
        )
        checkpoint.load_measured(optimizer, run, checkpoint.read_measured(packed))
        for group in optimizer.param_groups:
            if self._is_old and group["peak"] is None:
                entries = {p: optimizer.state.get(p, {}) for p in group["params"]}
                migration.keep_size_of_steps(group, entries, factors.index, had_net)
        return run

    def _find(self, optimizer: Optimizer) -> GroupIndex:
        return GroupIndex(optimizer.param_groups, self._settings, self._store["layer_types"])

    def _on_found_net(self, optimizer: Optimizer) -> tuple[RunningFactors, dict[str, Any]]:
        index = self._index or self._find(optimizer)
        state = self._store["state"]
        shared = migration.renamed(optimizer, index, self._packed | {"layers": state["layers"]})
        store = self._store | {"state": state | {"layers": shared["layers"]}}
        return stores.resumed(RunningFactors(index, self._settings, state["seed"]), store), shared


def _on_given_net(store: dict[str, Any]) -> RunningFactors:
    settings = settings_of(store["options"])
    index = MatrixIndex(store["net"], settings, store["layer_types"])
    return RunningFactors(index, settings, store["state"]["seed"])

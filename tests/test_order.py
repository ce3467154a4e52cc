"""A score is at its example's place, or the loader is refused."""

import pytest
import torch
from scoring import classes, fit, self_influence
from support import close, mlp
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset


class Drawing(Sampler):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return iter(self.draw().tolist())


class Stream(IterableDataset):
    def __init__(self, data, draw):
        self.data, self.draw = data, draw

    def __iter__(self):
        return (self.data[index] for index in self.draw())


def loaders(data, draw):
    return {
        "sampler": DataLoader(data, 6, sampler=Drawing(draw)),
        "batch sampler": DataLoader(data, batch_sampler=Drawing(lambda: draw().view(4, 6))),
        "stream": DataLoader(Stream(data, draw), 6),
    }


@pytest.fixture
def scored():
    net, data = mlp(), TensorDataset(*classes())
    curvature = fit(net, [data.tensors], likelihood="categorical")
    return data, lambda loader: self_influence(net, curvature, loader)


@pytest.mark.parametrize("kind", ["sampler", "batch sampler", "stream"])
def test_what_shuffles_is_refused(scored, kind):
    data, score = scored
    close(score(loaders(data, lambda: torch.arange(24))[kind]), score([data.tensors]))
    with pytest.raises(ValueError, match="shuffles"):
        score(loaders(data, lambda: torch.randperm(24))[kind])


@pytest.mark.parametrize("kind", ["sampler", "batch sampler"])
def test_so_is_a_sampler_that_always_shuffles_alike(scored, kind):
    (data, score), order = scored, torch.randperm(24)
    with pytest.raises(ValueError, match=r"list\(sampler\)"):
        score(loaders(data, lambda: order)[kind])
    close(score(DataLoader(data, 6, sampler=order.tolist())), score([data.tensors])[order])


def test_workers_that_may_overtake_each_other_are_refused(scored):
    data, score = scored
    with pytest.raises(ValueError, match="in_order"):
        score(DataLoader(data, 6, num_workers=1, in_order=False))

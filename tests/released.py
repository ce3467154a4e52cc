"""Programs that were run with a released version, and whose results are in `fixtures/`.

`python tests/released.py NAME` records `objects-NAME.pt`. With names of cases after that, it
records only those objects, with `scheduled` the runs of `SCHEDULED`, and with `curvature` a
`Curvature` and a `Laplace`. With `modes` it records the runs of `MODES`. With `index` it records
the folder `index-NAME`, and with `distributed` the archive `distributed-NAME.tar.xz`.
The pickles name this module's classes, so those keep their names.
"""

import copy
import io
import os
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import backward, convnet, weights
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler as schedulers

import ekfac
from ekfac import EKFAC, KFAC, BaseKFAC
from ekfac.optim import SGLD, AutoKFAC

FIXTURES = Path(__file__).with_name("fixtures")


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2))

    def forward(self, x):
        return self.weight @ x


class MixerLayer(ekfac.Layer):
    def input_rows(self, x, gy):
        return x.mT[None]

    def output_rows(self, gy):
        return gy.mT[None]


class CountingState(ekfac.BaseState):
    """A method with an attribute that only a pickle keeps."""

    folds = 0

    def layout(self):
        return {"squares": self.shape.matrix}

    def measure(self, batch):
        return {"squares": batch.squared_gradients()}

    def fold(self, measured):
        self.folds += 1
        super().fold(measured)

    def solve(self, gradient):
        return gradient / (self.tensors["squares"] + self.settings.eps)


class Labelled(EKFAC):
    def __init__(self, net, label):
        super().__init__(net, update_freq=10)
        self.label = label


class Everything(nn.Module):
    """One layer of each family."""

    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(2, 2, 1)
        self.norms = nn.Sequential(nn.BatchNorm2d(2), nn.InstanceNorm2d(2, affine=True))
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.tokens, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.norm, self.head.weight = nn.LayerNorm(4), self.tokens.weight

    def forward(self, x):
        tokens = x[:, 0].argmax(-1)
        x = self.norms(self.up(x).tanh()).prod(1) + self.tokens(tokens)
        return self.head(self.norm(x + self.attention(x, x, x)[0]))


def small():
    return nn.Sequential(nn.GroupNorm(1, 2), convnet())


def mixed():
    return nn.Sequential(nn.Flatten(2), Mixer(), nn.Tanh(), nn.Linear(16, 3))


def sampler(net, preconditioner=None, **options):
    return SGLD(net.parameters(), 1e-3, 100, preconditioner=preconditioner, **options)


NORMS = [nn.BatchNorm2d, nn.InstanceNorm2d, nn.LayerNorm]
CASES = {
    "KFAC": (small, lambda net: KFAC(net, update_freq=2, alpha=0.5, pi=True, include=net[0])),
    "KFAC-everything": (Everything, lambda net: KFAC(net, update_freq=2, include=NORMS)),
    "EKFAC": (small, lambda net: EKFAC(net, update_freq=10, likelihood="categorical")),
    "EKFAC-ra": (small, lambda net: EKFAC(net, sua=True, update_freq=10, ra=True, skip="1.0")),
    "KFAC-auto": (small, lambda net: KFAC(net, "auto", include=net[0])),
    "EKFAC-auto": (lambda: normed(65), lambda net: EKFAC(net, "auto")),
    "EKFAC-subclass": (small, lambda net: Labelled(net, "mine")),
    "BaseKFAC-extended": (mixed, lambda net: BaseKFAC(net, state_type=CountingState)),
    "AutoKFAC": (small, lambda net: AutoKFAC(net, weight_decay=0.1)),
    "AutoKFAC-groups": (small, lambda net: AutoKFAC(net, 0.02, params=net[1][2:].parameters())),
    "AutoKFAC-everything": (Everything, AutoKFAC),
    "AutoKFAC-bare": (mixed, lambda net: AutoKFAC(net.named_parameters())),
    "SGLD-plain": (small, sampler),
    "SGLD": (small, lambda net: sampler(net, EKFAC(net, update_freq=10, ra=True))),
    "SGLD-frozen": (small, lambda net: sampler(net, KFAC(net, 0.01), burn_in=2, temperature=0)),
}


def step(net, stepper, x):
    net.zero_grad()
    backward(net, x)
    stepper.step()
    if not isinstance(stepper, torch.optim.Optimizer):
        torch.optim.SGD(net.parameters(), 0.01).step()
    return weights(net)


def pickled(item):
    buffer = io.BytesIO()
    torch.save(item, buffer)
    return torch.frombuffer(bytearray(zlib.compress(buffer.getvalue())), dtype=torch.uint8)


def unpickled(data):
    return torch.load(io.BytesIO(zlib.decompress(data.numpy())), weights_only=False)


def trained(make, build):
    net = make()
    stepper = build(net)
    # The automatic mode reaches its full strength only at step 50.
    for _ in range(52 if getattr(stepper, "eps", None) == "auto" else 3):
        step(net, stepper, torch.randn(8, 2, 4, 4))
    net.zero_grad()
    return net, stepper


def record_cases(names):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    ekfac.register_layer(Mixer, MixerLayer)
    saved = {"batches": torch.randn(2, 8, 2, 4, 4)}
    for name in names:
        net, stepper = trained(*CASES[name])
        saved[name] = {
            "net": {key: tensor.clone() for key, tensor in net.state_dict().items()},
            "state": stepper.state_dict(),
            "pickle": pickled((net, stepper)),
            "next": [step(net, stepper, x) for x in saved["batches"]],
        }
    return saved


def record_objects():
    saved = record_cases(CASES)
    batches = saved["batches"]
    net, preconditioner = trained(*CASES["KFAC"])
    curvature = preconditioner.curvature()
    saved["Curvature"] = record_curvature(curvature)
    saved["norm"] = pickled(preconditioner.state_storage[net[0]])
    state = preconditioner.state_storage[net[1][0]]
    saved["parts"] = {"pickle": pickled((state, preconditioner.summary())), "xxt": state.xxt}

    net.preconditioner, net.sampler = preconditioner, sampler(net, preconditioner, temperature=0)
    saved["held"] = {
        "state": preconditioner.state_dict(),
        "net first": pickled(net),
        "preconditioner first": pickled((preconditioner, net)),
        "sampler first": pickled((net.sampler, net)),
        "next": [step(net, net.sampler, x) for x in batches],
    }
    return saved | {"Laplace": record_laplace(), "evaluating": record_evaluating()}


def record_curvature(curvature):
    v = {name: torch.randn(shape) for name, shape in curvature.shapes.items()}
    saved = {"state": curvature.state_dict(), "pickle": pickled(curvature)}
    return saved | {"v": v, "solved": curvature.solve(v, 0.1)}


def record_after_training():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    laplace = record_laplace()
    return {
        "Laplace": laplace,
        "Curvature": record_curvature(unpickled(laplace["pickle"]).curvature),
    }


def record_laplace():
    net, x = small(), torch.randn(8, 2, 4, 4)
    laplace = ekfac.Laplace(net, [(x, net(x).detach() + 0.1)], "gaussian").tune(per_layer=True)
    saved = {"net": net.state_dict(), "state": laplace.state_dict(), "pickle": pickled(laplace)}
    return saved | {"x": x, "predicted": laplace.predict(x)}


def record_evaluating():
    """In bfloat16 and eval(), where an entry has a remainder."""
    net = Everything().bfloat16()
    optimizer = AutoKFAC(net)
    for x in torch.randn(12, 8, 2, 4, 4).bfloat16():
        trained_weights = step(net, optimizer, x)
    net.zero_grad()
    optimizer.eval()
    saved = {"net": net.state_dict(), "state": optimizer.state_dict(), "weights": trained_weights}
    return saved | {"pickle": pickled((net, optimizer, optimizer.summary()))}


def doubled(optimizer):
    optimizer.param_groups[0]["lr"] *= 2
    return optimizer


def in_two_groups(net):
    groups = [{"params": net[0].parameters()}, {"params": net[1].parameters(), "lr": 0.003}]
    return AutoKFAC(net, params=groups)


def cosine(optimizer):
    return schedulers.CosineAnnealingLR(optimizer, 80)


def one_cycle(optimizer):
    return schedulers.OneCycleLR(optimizer, 0.004, 80)


SCHEDULED = {
    "own": (AutoKFAC, cosine),
    "doubled": (lambda net: doubled(AutoKFAC(net)), cosine),
    "cycle": (AutoKFAC, one_cycle),
    "decay": (lambda net: AutoKFAC(net, weight_decay=0.5), cosine),
    "number": (lambda net: AutoKFAC(net, 0.02, weight_decay=0.1), cosine),
    "small number": (lambda net: AutoKFAC(net, 1e-4), cosine),
    "groups": (in_two_groups, cosine),
    "bare": (lambda net: AutoKFAC(net.parameters()), cosine),
    "bare number": (lambda net: AutoKFAC(net.parameters(), 0.005), cosine),
}


def scheduled_steps(net, optimizer, scheduler, batches):
    """Each step's change to the weights."""
    changes = []
    for x in batches:
        before = weights(net)
        changes.append(step(net, optimizer, x) - before)
        scheduler.step()
    return torch.stack(changes)


def record_scheduled():
    """Runs of AutoKFAC that are saved with their schedulers, well after the warm-up."""
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    saved = {"batches": torch.randn(12, 4, 2, 4, 4)}
    for name, (build, schedule) in SCHEDULED.items():
        scheduler = schedule(optimizer := build(net := small()))
        scheduled_steps(net, optimizer, scheduler, torch.randn(34, 4, 2, 4, 4))
        states = copy.deepcopy([each.state_dict() for each in (net, optimizer, scheduler)])
        changes = scheduled_steps(net, optimizer, scheduler, saved["batches"])
        saved[name] = {"states": pickled(states), "changes": changes.float()}
    return saved


def normed(outputs=3):
    """It has batch norm and a grouped convolution."""
    convolution = nn.Conv2d(2, 4, 2, groups=2), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*convolution, nn.Linear(36, 2), nn.Linear(2, outputs, bias=False))


# The net's outputs, what AutoKFAC was given, and the mode that it was saved in. A side of 301 was
# too wide for a whole basis.
MODES = {
    "net-eval": (301, AutoKFAC, "eval"),
    "parameters-train": (3, lambda net: AutoKFAC(net.parameters(), 3e-3, amsgrad=True), "train"),
    "parameters-eval": (3, lambda net: AutoKFAC(net.parameters(), 3e-4), "eval"),
}


def both_modes(net, optimizer):
    """The net's state in each mode. The optimiser is left training."""
    optimizer.eval()
    averaged = copy.deepcopy(net.state_dict())
    optimizer.train()
    return {"eval": averaged, "train": copy.deepcopy(net.state_dict())}


def record_modes():
    torch.manual_seed(0)
    saved = {"batches": torch.randn(4, 8, 2, 4, 4)}
    for name, (outputs, build, mode) in MODES.items():
        optimizer = build(net := normed(outputs))
        for x in torch.randn(37, 8, 2, 4, 4):
            step(net, optimizer, x)
        net.zero_grad()
        saved[name] = both_modes(net, optimizer)
        getattr(optimizer, mode)()
        saved[name] |= {"state": optimizer.state_dict(), "pickle": pickled((net, optimizer))}
        optimizer.train()
        saved[name]["next"] = [step(net, optimizer, x) for x in saved["batches"]]
    return saved


def record_distributed(rank, folder, store):
    """Two ranks under FSDP2 save a nested and a flattened checkpoint, and the same state whole."""
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    os.chdir(folder)  # A checkpoint records its own path, which should be a relative one.
    torch.manual_seed(0)
    optimizer = AutoKFAC(net := fully_shard(small(), mesh=init_device_mesh("cpu", (2,))))
    for x in torch.randn(21, 2, 8, 2, 4, 4):
        optimizer.zero_grad()
        backward(net, x[rank])
        optimizer.step()
    for name, flatten in (("nested", False), ("flattened", True)):
        options = helpers.StateDictOptions(flatten_optimizer_state_dict=flatten)
        model, state = helpers.get_state_dict(net, optimizer, options=options)
        dcp.save({"model": model, "optimizer": state}, checkpoint_id=name)
    options = helpers.StateDictOptions(full_state_dict=True)
    model, state = helpers.get_state_dict(net, optimizer, options=options)
    if rank == 0:
        torch.save({"model": model, "optimizer": state}, "whole.pt")
    dist.destroy_process_group()


def converted_checkpoint(folder, form):
    """Unpacks what `record_distributed` has saved, and reads one form as the changelog says."""
    shutil.unpack_archive(FIXTURES / "distributed-e6a5dfa.tar.xz", folder, filter="data")
    dcp_to_torch_save(folder / form, folder / "converted.pt")
    return torch.load(folder / "converted.pt", weights_only=True)


def indexed_net():
    """Its layers are stored as signs with and without shared coordinates, and as factors."""
    layers = nn.Conv1d(4, 4, 2, groups=2), nn.Tanh(), nn.Linear(24, 24), nn.Tanh()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(2), nn.Flatten(), nn.Linear(8, 3))


def record_index(folder):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    net, x, y = indexed_net(), torch.randn(12, 4, 25), torch.randint(3, (12,))
    curvature = ekfac.fit(net, [(x, y)], likelihood="categorical")
    index = ekfac.Index.build(folder, net, curvature, [(x, y)], example_bytes=56, eps=1e-8)
    saved = {"weights": net.state_dict(), "curvature": curvature.state_dict(), "data": [x, y]}
    scores = ekfac.influence(net, curvature, [(x[:3], y[:3])], index)
    with (folder / "scores.pt").open("xb") as file:
        torch.save(saved | {"scores": scores}, file)


def record(release, names):
    if names == ["index"]:
        return record_index(FIXTURES / f"index-{release}")
    if names == ["distributed"]:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, "saved")).mkdir()
            torch.multiprocessing.spawn(record_distributed, (folder, f"{scratch}/store"), 2)
            return shutil.make_archive(FIXTURES / f"distributed-{release}", "xztar", folder)
    with (FIXTURES / f"objects-{release}.pt").open("xb") as file:
        if names == ["modes"]:
            return torch.save(record_modes(), file)
        if names == ["scheduled"]:
            return torch.save(record_scheduled(), file)
        if names == ["curvature"]:
            return torch.save(record_after_training(), file)
        torch.save(record_cases(names) if names else record_objects(), file)


if __name__ == "__main__":
    # By its own name, so that the pickles do not name __main__.
    import released

    released.record(sys.argv[1], sys.argv[2:])

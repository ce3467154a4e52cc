"""Builds that stop and go on, folders that are not ours, and files that are damaged."""

import errno
import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import released
import torch
import torch.nn.functional as F
from scoring import batched, build, fit, influence, self_influence, sequence_problem, transformer
from support import Wired, close, hooks_on
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ekfac import Curvature, Index
from ekfac.curvature.index.files import RecordFile

HEADER, RECORDS = "ekfac-index.json", "records-0.bin"


def summed(**options):
    return lambda logits, y: F.cross_entropy(logits.mT, y, reduction="sum", **options)


class Run:
    def __init__(self, folder):
        self.net, self.curvature, self.data = sequence_problem()
        self.folder, self.batches = folder / "an index é", batched(5, *self.data.tensors)
        self.expected = self.scores(self.build(folder=folder / "whole"))

    def build(self, batches=None, folder=None, **options):
        batches = self.batches if batches is None else batches
        return build(folder or self.folder, self.net, self.curvature, batches, **options)

    def interrupt(self, after):
        def batches():
            yield from self.batches[:after]
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            self.build(batches())

    def scores(self, index):
        return influence(self.net, self.curvature, self.batches[:1], index)

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.mark.parametrize("after", [1, 5, 8])
def test_an_interrupted_build_resumes_without_running_the_net_on_what_it_has(run, after):
    run.interrupt(after)
    with pytest.raises(ValueError, match=r"unfinished: call Index\.build again"):
        Index(run.folder)
    assert not hooks_on(run.net)
    seen = []
    run.net.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    index = run.build()
    ran = [n for n, (x, _) in enumerate(run.batches) if any(torch.equal(x, s) for s in seen)]
    # The first is run to check the loss, and so is any that brings a new label.
    assert set(ran) - {1} == {0, *range(after - 1, 8)} - {1}
    close(run.scores(index), run.expected)


@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.5, 0.99])
@pytest.mark.parametrize("tail", [b"", bytes(700)])
def test_a_file_that_stops_anywhere_resumes(run, share, tail):
    run.interrupt(6)
    data = (run.folder / RECORDS).read_bytes()
    (run.folder / RECORDS).write_bytes(data[: int(share * len(data))] + tail)
    close(run.scores(run.build()), run.expected)


@pytest.mark.parametrize("failing", range(11))
def test_a_full_disk(run, failing, monkeypatch):
    """The header is written twice, eight batches once, and then they are synced."""
    writes = iter(range(11))

    def filling(function):
        def write(*arguments):
            function(*arguments)
            if next(writes) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        return write

    with monkeypatch.context() as patch:
        patch.setattr(RecordFile, "write", filling(RecordFile.write))
        patch.setattr("os.fsync", filling(lambda _: None))
        with pytest.raises(OSError, match="No space"):
            run.build()
    with pytest.raises((ValueError, FileNotFoundError), match=r"unfinished|no index"):
        Index(run.folder)
    close(run.scores(run.build()), run.expected)


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_build_of_something_else_changes_nothing(run, is_whole):
    run.build() if is_whole else run.interrupt(4)
    before, (x, y) = run.files(), run.data.tensors
    relabelled = y.clone()
    relabelled[2, 0] = (y[2, 0] + 1) % 6
    cases = [
        ({"batches": batched(5, x, relabelled)}, "other data"),
        ({"batches": batched(4, x, y)}, "other batches"),
        ({"batches": run.batches[:2]}, "other data"),
        ({"example_bytes": 2048}, "example_bytes=8192"),
        ({"eps": 3.0}, "another eps"),
        ({"loss_fn": lambda z, y: F.cross_entropy(-z.mT, y, reduction="sum")}, "another loss"),
        ({"loss_fn": summed(label_smoothing=0.01)}, "another loss"),
        ({"loss_fn": summed(weight=torch.full((6,), 1.01))}, "another loss"),
        ({"ignore_index": 0}, "another loss"),
    ]
    for options, message in cases + [({"batches": run.batches * 2}, "other data")] * is_whole:
        with pytest.raises(FileExistsError, match=message):
            run.build(**options)
    assert run.files() == before
    close(run.scores(run.build()), run.expected)
    assert not is_whole or run.files() == before


def test_the_same_loss_may_be_written_in_another_way(run):
    run.interrupt(4)
    close(run.scores(run.build(loss_fn=summed())), run.expected)


def test_a_loss_that_differs_on_one_rare_class(run):
    for number, (_, y) in enumerate(run.batches):
        y.clamp_(max=4)[0, 0] = 5 if number == 3 else 0
    run.build()
    with pytest.raises(FileExistsError, match="another loss"):
        run.build(loss_fn=summed(weight=torch.tensor([1.0, 1, 1, 1, 1, 2])))


class Graph:
    def __init__(self, nodes):
        self.nodes, self.itself = nodes, self


# How a batch may hold its input, and how the net gets a dense tensor back.
FORMS = {
    "sparse": (torch.Tensor.to_sparse, torch.Tensor.to_dense),
    "compressed": (torch.Tensor.to_sparse_csr, torch.Tensor.to_dense),
    "nested": (
        lambda x: torch.nested.as_nested_tensor(list(x), layout=torch.jagged),
        lambda x: torch.stack(x.unbind()),
    ),
    "array": (torch.Tensor.numpy, torch.tensor),
    "numbers": (torch.Tensor.tolist, torch.tensor),
    "text": (lambda x: json.dumps(x.tolist()), lambda x: torch.tensor(json.loads(x))),
    "object": (Graph, lambda graph: graph.nodes),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("form", FORMS)
def test_other_data_is_noticed_in_any_form(form, tmp_path):
    def batches(x):
        return [(wrap(some), labels) for some, labels in batched(4, x, y)]

    (wrap, unwrap), x, y = FORMS[form], torch.randn(20, 5), torch.zeros(20, dtype=torch.long)
    net = Wired(lambda net, x: net.head(unwrap(x)), head=nn.Linear(5, 3))
    curvature = fit(net, batches(x), likelihood="categorical")
    for _ in range(2):
        assert len(build(tmp_path, net, curvature, batches(x.clone()))) == 20
    x[9, 2] += 1e-3
    with pytest.raises(FileExistsError, match="other data"):
        build(tmp_path, net, curvature, batches(x))


def meeting(batches, at, action):
    for number, batch in enumerate(batches):
        if number == at:
            action()
        yield batch


@pytest.mark.parametrize("append", [False, True])
def test_a_second_builder_in_this_process_is_refused(run, append):
    def intrude():
        with pytest.raises(FileExistsError, match="another build is writing"):
            run.build(append=append)

    if append:
        run.build()
    index = run.build(meeting(run.batches, 3, intrude), append=append)
    close(run.scores(index), run.expected.repeat(1, 1 + append))


def test_a_builder_that_came_and_went_during_the_first_batch_is_not_overwritten(run):
    with pytest.raises(FileExistsError, match="other data"):
        run.build(meeting(run.batches[::-1], 0, run.build))
    close(run.scores(Index(run.folder)), run.expected)


def test_the_lock_of_another_process_holds_until_that_is_killed(run):
    run.interrupt(3)
    program = (
        "import pathlib, sys\n"
        "from ekfac.curvature.index.building import locked\n"
        "with locked(pathlib.Path(sys.argv[1]), 0):\n"
        "    print(flush=True), input()"
    )
    command = sys.executable, "-c", program, run.folder
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(FileExistsError, match="another build is writing"):
            run.build()
        other.kill()
    close(run.scores(run.build()), run.expected)


def test_appending_equals_one_build(run):
    first = run.build(run.batches[:3], eps=0.3, example_bytes=100)
    run.build(iter(run.batches[3:4]), append=True)
    rest = TensorDataset(*run.data[20:])
    index = run.build(DataLoader(rest, 7), append=True, loss_fn=summed())
    whole = run.build(folder=run.folder.parent / "one", eps=0.3, example_bytes=100)
    assert (len(first), len(index)) == (15, 40)
    close(run.scores(Index(run.folder)), run.scores(whole))
    close(run.scores(first), run.scores(whole)[:, :15])
    ask = partial(influence, run.net, run.curvature, run.batches[-1:], top_k=4, rescore=run.data)
    close(tuple(ask(index)), tuple(ask(whole)))
    with pytest.raises(FileExistsError, match="has been appended to"):
        run.build(run.batches[:3], eps=0.3, example_bytes=100)


@pytest.mark.parametrize("then", ["the same", "shorter", "another start", "another end"])
def test_an_append_that_fails_leaves_the_index_whole(run, then):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    run.build()
    with pytest.raises(OSError, match="No space"):
        run.build(meeting(run.batches, 6, fail), append=True)
    close(run.scores(Index(run.folder)), run.expected)
    orders = {"shorter": [0, 1], "another start": [7, 1, 2], "another end": [0, 1, 2, 7, 6, 5, 4]}
    order = orders.get(then, range(8))
    index = run.build((run.batches[number] for number in order), append=True)
    added = run.expected.unflatten(1, (8, 5))[:, order].flatten(1)
    close(run.scores(index), torch.cat([run.expected, added], 1))


def test_an_append_of_something_else_is_refused(run):
    with pytest.raises(FileNotFoundError, match="no index at"):
        run.build(append=True)
    run.interrupt(2)
    with pytest.raises(ValueError, match="unfinished: finish it"):
        run.build(append=True)
    run.build()
    longer = [(torch.randn(3, 7, 8), torch.randint(6, (3, 7)))]
    for options, kind, message in [
        ({"loss_fn": summed(label_smoothing=0.05)}, FileExistsError, "another loss"),
        ({"loss_fn": lambda z, y: F.cross_entropy(z.mT, y)}, FileExistsError, "another loss"),
        ({"eps": 3.0}, FileExistsError, "another eps"),
        ({"example_bytes": 100}, FileExistsError, "example_bytes=8192"),
        ({"batches": []}, ValueError, "train is empty"),
        ({"append": "yes"}, TypeError, "append must be"),
    ]:
        with pytest.raises(kind, match=message):
            run.build(**{"batches": longer, "append": True} | options)
        close(run.scores(Index(run.folder)), run.expected)
    assert len(run.build(longer, append=True)) == 43


def test_an_append_of_text_checks_its_loss_and_the_header_holds_no_tokens(tmp_path):
    def text(rows, length):
        tokens = torch.randint(777_000, 777_011, (rows, length))
        return [{"input_ids": tokens - 777_000, "labels": tokens - 777_000, "ids": tokens}]

    def smoothed(output, batch, smoothing):
        logits, labels = output.logits[:, :-1].mT, batch["labels"][:, 1:]
        return F.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="sum")

    net = transformer("LlamaForCausalLM")
    add = partial(build, tmp_path, net, fit(net, text(6, 5), likelihood="categorical"))
    add(text(6, 5))
    assert len(add(text(1, 9), partial(smoothed, smoothing=0), append=True)) == 7
    with pytest.raises(FileExistsError, match="another loss"):
        add(text(3, 4), partial(smoothed, smoothing=0.1), append=True)
    assert "777" not in json.dumps(json.loads((tmp_path / HEADER).read_text())["probe"]["tensors"])


def test_what_is_not_an_index_is_left_alone(run, tmp_path):
    run.folder.mkdir()
    (run.folder / RECORDS).write_text("mine")
    for path in run.folder, run.folder / RECORDS:
        with pytest.raises(FileExistsError, match="is no index"):
            run.build(folder=path)
        with pytest.raises(FileNotFoundError, match="no index at"):
            Index(path)
    (run.folder / HEADER).write_text("[]")
    with pytest.raises(ValueError, match="cannot be read"):
        run.build()
    assert run.files() == {RECORDS: b"mine", HEADER: b"[]"}


@pytest.mark.parametrize(
    "name", [".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", ".snapshot"]
)
def test_a_folder_that_the_system_has_marked_counts_as_empty(run, name):
    run.folder.mkdir()
    make = Path.mkdir if name in ("lost+found", ".snapshot") else Path.touch
    make(run.folder / name)
    close(run.scores(run.build()), run.expected, 0)
    assert (run.folder / name).exists()


def test_bad_arguments_leave_no_folder(run):
    for options, kind, message in [
        ({"example_bytes": 20}, ValueError, "example_bytes must be at least 42 for 2 layers"),
        ({"example_bytes": 1.5}, TypeError, "example_bytes"),
        ({"batches": []}, ValueError, "train is empty"),
        ({"batches": DataLoader(run.data, 5, shuffle=True)}, ValueError, "shuffle=False"),
        ({"loss_fn": lambda z, y: z}, ValueError, "loss_fn must return"),
        ({"folder": 3}, TypeError, "path must be"),
    ]:
        with pytest.raises(kind, match=message):
            run.build(**options)
    assert not run.folder.exists()
    assert run.scores(run.build(example_bytes=42)).isfinite().all()


def test_every_changed_byte_is_refused(run):
    run.build()
    for name, data in run.files().items():
        for place in range(0, len(data), 23):
            changed = bytearray(data)
            changed[place] ^= 1
            (run.folder / name).write_bytes(changed)
            with pytest.raises(ValueError, match=rf"{name} (is damaged|cannot be read)"):
                run.scores(Index(run.folder))
        (run.folder / name).write_bytes(data)


def test_records_that_are_missing_moved_or_another_indexs_are_refused(run, tmp_path):
    index = run.build()
    data, path = run.files()[RECORDS], run.folder / RECORDS
    others, half = (tmp_path / "whole" / RECORDS).read_bytes(), len(data) // 2
    for changed in data[:half], data + data, data[half:] + data[:half], others:
        path.write_bytes(changed)
        with pytest.raises(ValueError, match=f"{RECORDS} is damaged"):
            run.scores(Index(run.folder))
    path.unlink()
    for use in run.build, lambda: Index(run.folder), lambda: run.scores(index):
        with pytest.raises(ValueError, match=f"{RECORDS} is damaged"):
            use()


def test_a_header_may_be_saved_again_by_an_editor_but_not_be_newer(run, tmp_path):
    shutil.move(tmp_path / "whole", run.folder)
    header = json.loads(run.files()[HEADER])
    (run.folder / HEADER).write_text(json.dumps(header, indent=2), "utf-8-sig", newline="\r\n")
    close(run.scores(Index(run.folder)), run.expected)
    (run.folder / HEADER).write_text(json.dumps(header | {"version": 3}))
    with pytest.raises(ValueError, match="upgrade ekfac"):
        Index(run.folder)


def test_other_weights_and_another_curvature_are_refused_by_name(run):
    index, curvature = run.build(), run.curvature
    run.curvature = fit(run.net, run.batches, likelihood="categorical")
    for use in run.build, lambda: run.scores(index):
        with pytest.raises(ValueError, match=r"another curvature.*layers '0', '2'"):
            use()
    run.curvature = type(curvature).from_state_dict(curvature.state_dict())
    close(run.scores(index), run.expected)
    run.net[2].bias.data[0] += 1e-6
    for use in run.build, lambda: run.scores(index):
        with pytest.raises(ValueError, match=r"other weights.*tensor '2\.bias'"):
            use()


def test_a_layer_that_gains_rows(tmp_path):
    net = Wired(lambda net, x: sum(map(net.cell, x.unbind(1))), cell=nn.Linear(3, 2))
    short, long = ((torch.randn(4, steps, 3), torch.randint(2, (4,))) for steps in (1, 2))
    curvature = fit(net, [long], likelihood="categorical")
    with pytest.raises(ValueError, match=r"'cell' had one row.*start train with"):
        build(tmp_path / "a", net, curvature, [short, long])
    assert len(build(tmp_path / "b", net, curvature, [long, short])) == 8


@pytest.mark.parametrize("version", [1, 2])
def test_the_fixture_of_each_format(version, tmp_path):
    folder = shutil.copytree(released.FIXTURES / f"index-{version}", tmp_path / "index")
    saved, net = torch.load(folder / "scores.pt", weights_only=True), released.indexed_net()
    net.load_state_dict(saved["weights"])
    curvature = Curvature.from_state_dict(saved["curvature"])
    index, data = Index(folder), TensorDataset(*saved["data"])
    close(influence(net, curvature, [data[:3]], index), saved["scores"], 1e-6)
    # Rescoring codes some examples anew, and refuses them unless they match the file's.
    assert influence(net, curvature, [data[:3]], index, top_k=2, rescore=data).values.shape == (
        3,
        2,
    )
    again = partial(build, folder, net, curvature, [data[:]], example_bytes=56, eps=1e-8)
    assert len(again()) == 12
    with pytest.raises(FileExistsError, match="another loss"):
        again(partial(F.cross_entropy, label_smoothing=0.05))
    exact = self_influence(net, curvature, [data[:]], eps=1e-8)
    assert (self_influence(net, curvature, index) / exact).median() == pytest.approx(1, abs=0.5)
    again(append=True)
    close(influence(net, curvature, [data[:3]], Index(folder)), saved["scores"].repeat(1, 2), 1e-6)

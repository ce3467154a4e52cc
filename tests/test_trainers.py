"""Runs in Lightning, Hugging Face's Trainer and Accelerate, against the plain loop."""

import copy
import shutil
import signal
from functools import partial
from pathlib import Path

import accelerate
import lightning
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from support import close, data, hooks_on, mlp, run, weights
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from ekfac import EKFAC, KFAC
from ekfac.integrations.lightning import AutoKFACCallback
from ekfac.integrations.lightning import PreconditionerCallback as LightningCallback
from ekfac.integrations.transformers import PreconditionerCallback as TrainerCallback
from ekfac.integrations.transformers import use_autokfac
from ekfac.optim import AutoKFAC

pytestmark = pytest.mark.usefixtures("float32")

NUMERIC = {"eps": 0.01, "update_freq": 4, "ra": True}
OPTIONS = {"sgd": NUMERIC, "fused": NUMERIC, "automatic": {"eps": "auto"}}  # By the model's kind.
BATCH, PARTS, STEPS, CLIP = 8, 2, 6, 0.3
HALF = {"full": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Model(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.net, self.kind = mlp(), kind

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.net(x), labels)}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        if self.kind in ("auto", "parameters"):
            return AutoKFAC(self if self.kind == "auto" else self.parameters())
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5, fused=self.kind == "fused")


def examples():
    """Two equal epochs."""
    generator, count = torch.Generator().manual_seed(1), BATCH * STEPS
    pairs = (
        torch.randn(count, 5, generator=generator),
        torch.randint(3, (count,), generator=generator),
    )
    return [{"x": x, "labels": label} for x, label in zip(*pairs, strict=True)] * 2


def plain_loop(model, precision, clip):
    model = copy.deepcopy(model)
    optimizer, half = model.configure_optimizers(), HALF[precision]
    scaler = torch.amp.GradScaler("cpu", 1024, enabled=precision == "fp16")
    options = OPTIONS.get(model.kind)
    preconditioner = options and EKFAC(model, scaler=scaler, **options)
    for index, batch in enumerate(DataLoader(examples(), BATCH), start=1):
        with torch.autocast("cpu", half, enabled=bool(half)):
            loss = model(**batch)["loss"]
        scaler.scale(loss / PARTS).backward()
        if index % PARTS:
            continue
        scaler.unscale_(optimizer)
        if clip == "before":
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        if preconditioner:
            preconditioner.step()
        if clip == "after":
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return weights(model)


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        *((kind, name) for kind in ("sgd", "auto") for name in HALF),
        ("fused", "fp16"),
        ("automatic", "fp16"),
    ],
)
def test_lightning(kind, precision, tmp_path):
    clip = None if kind == "fused" else "after"

    def run(model, resume=None):
        plugins = None
        if precision != "full":
            scaler = torch.amp.GradScaler("cpu", 1024) if precision == "fp16" else None
            plugins = MixedPrecision("16-mixed" if scaler else "bf16-mixed", "cpu", scaler)
        callbacks = [ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)]
        callbacks += [] if kind == "auto" else [LightningCallback(EKFAC, **OPTIONS[kind])]
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            accumulate_grad_batches=PARTS,
            gradient_clip_val=clip and CLIP,
            plugins=plugins,
            callbacks=callbacks,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loader = DataLoader(examples()[: BATCH * STEPS], BATCH)
        trainer.fit(model, loader, ckpt_path=resume, weights_only=True)
        assert trainer.global_step == STEPS
        return weights(model)

    model = Model(kind)
    expected = plain_loop(model, precision, clip)
    close(run(model), expected, 1e-6)
    assert kind == "auto" or not hooks_on(model)
    close(run(Model(kind), tmp_path / "epoch=0.ckpt"), expected, 1e-6)


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


@pytest.mark.parametrize("kind", ["sgd", "automatic", "auto"])
@pytest.mark.parametrize(
    ("precision", "clip"), [("full", "before"), ("bf16", None), ("fp16", None), ("fp16", "before")]
)
def test_hugging_face(kind, precision, clip, tmp_path):
    def run(model, folder, resume=None, **more):
        accelerate.state.AcceleratorState._reset_state(True)
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            use_cpu=True,
            bf16=precision == "bf16",
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=PARTS,
            max_steps=STEPS,
            max_grad_norm=CLIP if clip else 0,
            lr_scheduler_type="constant",
            save_steps=3,
            disable_tqdm=True,
            **more,
        )
        trainer = InOrder(
            model,
            arguments,
            train_dataset=examples(),
            optimizers=(model.configure_optimizers(), None),
            callbacks=[] if kind == "auto" else [TrainerCallback(EKFAC, **OPTIONS[kind])],
        )
        if precision == "fp16":  # Accelerate makes a scaler only for accelerators
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 1024)
            trainer.accelerator.native_amp = True
            trainer.accelerator.state._mixed_precision = "fp16"
        trainer.train(resume and str(resume))
        return weights(model)

    model = Model(kind)
    expected = plain_loop(model, precision, clip)
    close(run(model, "first"), expected, 1e-6)
    close(run(Model(kind), "second", tmp_path / "first" / "checkpoint-3"), expected, 1e-6)
    if kind == "sgd" and precision == "full":
        moved = shutil.move(tmp_path / "first" / "checkpoint-3", tmp_path / "moved")
        resume = partial(run, folder="third", resume=moved)
        with pytest.raises(FileNotFoundError, match="resume_from_checkpoint"):
            resume(Model(kind))
        close(resume(Model(kind), resume_from_checkpoint=str(moved)), expected, 1e-6)


def test_accelerate(tmp_path):
    def run(model, resume):
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=PARTS)
        model, optimizer = accelerator.prepare(model, AutoKFAC(model))
        if resume:
            accelerator.load_state(tmp_path)
        for index, batch in list(enumerate(DataLoader(examples(), BATCH), start=1))[resume:]:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if index == STEPS:
                accelerator.save_state(tmp_path)
        return weights(model)

    model = Model("auto")
    expected = plain_loop(model, "full", None)
    close(run(model, 0), expected, 1e-6)
    close(run(Model("auto"), STEPS), expected, 1e-6)


def normed():
    return mlp().append(nn.BatchNorm1d(3))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_accelerate_prepares_it_without_making_its_state(device):
    """Under FSDP2 that comes before the sharding, so each device would hold the whole of it."""
    accelerate.state.AcceleratorState._reset_state(True)
    with torch.device(device):
        net = normed()
    optimizer, sent = AutoKFAC(net), []
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.register_load_state_dict_pre_hook(lambda _, state: sent.extend(tree_leaves(state)))
    accelerator = accelerate.Accelerator(cpu=True)
    prepared = accelerator.prepare(optimizer)
    assert sent
    assert not any(map(torch.is_tensor, sent))
    assert not any(t.numel() for entry in optimizer.state.values() for t in entry.values())
    net.to_empty(device="cpu").load_state_dict((twin := normed()).state_dict())
    close(run(net, prepared, data(8, 5)), run(twin, AutoKFAC(twin), data(8, 5)), 0)


def test_the_callback_wants_a_maker_not_a_preconditioner():
    with pytest.raises(TypeError, match="make must be"):
        LightningCallback(EKFAC(mlp()))


def hugging_face_arguments(folder, **given):
    accelerate.state.AcceleratorState._reset_state(True)
    fixed = {"use_cpu": True, "per_device_train_batch_size": BATCH, "disable_tqdm": True}
    return transformers.TrainingArguments(folder, max_steps=12, max_grad_norm=0, **fixed, **given)


@pytest.mark.parametrize("rate", [None, 0.003])
@pytest.mark.parametrize("how", ["use_autokfac", "optimizer_cls_and_kwargs"])
def test_hugging_face_builds_an_autokfac_that_obeys_its_arguments(how, rate, tmp_path):
    original = Model("auto")

    def run(folder, resume=None):
        given = {"weight_decay": 0.5, "warmup_steps": 2, "save_steps": 10, "logging_steps": 4}
        given |= {"adam_beta1": 0.7, "adam_epsilon": 1e-6}
        given |= {"learning_rate": rate} if rate else {}
        parts = copy.deepcopy(original), hugging_face_arguments(tmp_path / folder, **given)
        if how == "use_autokfac":
            trainer = use_autokfac(InOrder(*parts, train_dataset=examples()))
        else:
            chosen = AutoKFAC, {"lr": rate}
            trainer = InOrder(*parts, train_dataset=examples(), optimizer_cls_and_kwargs=chosen)
        trainer.train(resume and str(resume))
        return trainer

    model, averaged = copy.deepcopy(original), []
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.5), (1, 0))
    ]
    given = (rate or 5e-5, (0.7, 0.999), 1e-6) if how == "use_autokfac" else (rate,)
    optimizer = AutoKFAC(model, *given, params=groups)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, 12)
    for batch in DataLoader(examples(), BATCH):
        optimizer.train()
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
        schedule.step()
        if how == "use_autokfac":
            optimizer.eval()
        averaged.append(weights(model))

    first, saved = run("first"), tmp_path / "first" / "checkpoint-10"
    for trainer in (first, run("second", saved)):
        close(weights(trainer.model), averaged[-1], 1e-6)
    safetensors.torch.load_model(model, saved / "model.safetensors")
    close(weights(model), averaged[9], 1e-6)
    if how == "use_autokfac":
        assert [entry.get("ekfac/steps") for entry in first.state.log_history] == [4, 8, 12, None]
        with pytest.raises(ValueError, match="has an optimiser"):
            use_autokfac(first)


class LayerwiseRates(InOrder):
    """Its first layer is held still, and its last is fast."""

    kind = None

    def create_optimizer(self, model=None):
        kind, options = self.get_optimizer_cls_and_kwargs(self.args)
        rates = zip(self.model.net[::2], (0, 1, 4), strict=True)
        groups = [
            {"params": layer.parameters(), "lr": rate * self.args.learning_rate, "depth": rate}
            for layer, rate in rates
        ]
        decay = {"weight_decay": self.args.weight_decay}
        self.optimizer = (
            self.kind(groups, **decay) if self.kind else kind(groups, **options, **decay)
        )
        return self.optimizer


@pytest.mark.parametrize("kind", [None, partial(torch.optim.SGD, momentum=0.1), AutoKFAC])
@pytest.mark.parametrize("options", [{}, {"lr": 2e-4, "weight_decay": 0.3, "momentum": 0.6}])
def test_use_autokfac_keeps_the_groups_of_a_subclass(options, kind, tmp_path):
    twin = copy.deepcopy(model := Model("auto"))
    given = {"learning_rate": 1e-3, "weight_decay": 0.1, "lr_scheduler_type": "constant"}
    trainer = LayerwiseRates(model, hugging_face_arguments(tmp_path, **given), None, examples())
    trainer.kind = kind
    use_autokfac(trainer, **options).train()
    assert [group["depth"] for group in trainer.optimizer.param_groups] == [0, 1, 4]
    assert (trainer.args.learning_rate, trainer.args.weight_decay) == (1e-3, 0.1)
    close(weights(model.net[0]), weights(twin.net[0]), 0)

    options = {"lr": 1e-3, "weight_decay": 0.1} | options
    options["betas"] = None if kind is AutoKFAC else (0.9, 0.999)
    layers = zip(twin.net[::2], (0, 1, 4), strict=True)
    groups = [{"params": m.parameters(), "lr": rate * options["lr"]} for m, rate in layers]
    optimizer = AutoKFAC(twin, params=groups, **options)
    run(twin, optimizer, DataLoader(examples(), BATCH), lambda n, b: n(**b)["loss"].backward())
    optimizer.eval()
    close(weights(model), weights(twin), 1e-6)


WAYS = {
    "use_autokfac": lambda make, net: use_autokfac(make()),
    "parameters": lambda make, net: make(optimizers=(AutoKFAC(net.parameters()), None)),
    "class": lambda make, net: make(optimizer_cls_and_kwargs=(AutoKFAC, {})),
    "net": lambda make, net: use_autokfac(make(optimizers=(AutoKFAC(net), None))),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_trainer_saves_the_weights_that_it_evaluates(way, tmp_path):
    """It saves because a later callback asks, from inside a callback, and at the end."""
    evaluated = {}

    class Saving(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == 10
            if state.global_step == 11:
                trainer.save_model(tmp_path / "by-hand")

    class Evaluating(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, **kwargs):
            evaluated[state.global_step] = weights(kwargs["model"])

    for callback, steps in (Evaluating(), 1), (Saving(), 99):
        torch.manual_seed(0)
        given = {"eval_strategy": "steps", "eval_steps": steps, "lr_scheduler_type": "constant"}
        net, arguments = Model("auto"), hugging_face_arguments(tmp_path, **given)
        data_sets = {"train_dataset": examples(), "eval_dataset": examples()[:BATCH]}
        make = partial(InOrder, net, arguments, callbacks=[callback], **data_sets)
        (trainer := WAYS[way](make, net)).train()
    trainer.save_model(tmp_path / "last")
    for step, folder in (10, "checkpoint-10"), (11, "by-hand"), (12, "last"):
        safetensors.torch.load_model(net, tmp_path / folder / "model.safetensors")
        close(weights(net), evaluated[step], 0)


def lightning_trainer(folder, *callbacks, **given):
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=12)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return lightning.Trainer(accelerator="cpu", callbacks=[saving, *callbacks], **quiet | given)


@pytest.mark.parametrize("kind", ["auto", "parameters"])
def test_lightning_saves_and_ends_with_the_averaged_weights(kind, tmp_path):
    model, loader = Model(kind), DataLoader(examples(), BATCH)
    twin, averaged = copy.deepcopy(model), []
    optimizer = AutoKFAC(twin)
    for batch in [*loader, *loader]:
        optimizer.train()
        optimizer.zero_grad()
        twin(**batch)["loss"].backward()
        optimizer.step()
        optimizer.eval()
        averaged.append(weights(twin))
    for net, resume in (model, None), (Model(kind), tmp_path / "step=12.ckpt"):
        logger = CSVLogger(tmp_path)
        trainer = lightning_trainer(
            tmp_path, AutoKFACCallback(), max_steps=24, logger=logger, log_every_n_steps=6
        )
        trainer.fit(net, loader, ckpt_path=resume, weights_only=True)
        close(weights(net), averaged[-1], 1e-6)
        assert "ekfac/pace" in Path(logger.log_dir, "metrics.csv").read_text()
    twin.load_state_dict(torch.load(tmp_path / "step=12.ckpt")["state_dict"])
    close(weights(twin), averaged[11], 1e-6)


def test_lightning_saves_the_same_weights_with_the_optimiser_and_without(tmp_path):
    alone = ModelCheckpoint(tmp_path, "alone", save_weights_only=True, every_n_train_steps=10)
    whole = ModelCheckpoint(tmp_path, "whole", every_n_train_steps=10)
    saved = []
    for saving in (alone, whole):
        torch.manual_seed(0)
        trainer = lightning_trainer(tmp_path / "other", saving, AutoKFACCallback(), max_steps=11)
        trainer.fit(Model("auto"), DataLoader(examples(), BATCH))
        saved.append(torch.load(saving.best_model_path)["state_dict"])
    close(*saved, 0)


def test_hugging_face_resumes_from_a_just_in_time_checkpoint(tmp_path):
    class Signal(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            for callback in trainer.callback_handler.callbacks:
                if hasattr(callback, "jit_manager"):
                    callback.jit_manager.is_checkpoint_requested = state.global_step == 5

    def made(folder, *callbacks, **given):
        torch.manual_seed(0)
        arguments = hugging_face_arguments(folder, optim="sgd", learning_rate=0.01, **given)
        callbacks = [TrainerCallback(partial(EKFAC, **NUMERIC)), *callbacks]
        return InOrder(Model("sgd"), arguments, train_dataset=examples(), callbacks=callbacks)

    handler = signal.getsignal(signal.SIGTERM)
    (trainer := made(tmp_path / "stopped", Signal(), enable_jit_checkpoint=True)).train()
    signal.signal(signal.SIGTERM, handler)
    assert trainer.state.global_step < 12
    (resumed := made(tmp_path / "stopped")).train(resume_from_checkpoint=True)
    (whole := made(tmp_path / "whole")).train()
    close(weights(resumed.model), weights(whole.model), 1e-6)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "theirs", [WeightAveraging, partial(StochasticWeightAveraging, 5e-4, 2, 1, device=None)]
)
def test_lightnings_own_averaging_is_left_to_it(theirs, order, tmp_path):
    original, loader, ends = Model("auto"), DataLoader(examples(), BATCH), []
    for folder, callbacks in ("with", [AutoKFACCallback()]), ("without", []):
        model, callbacks = copy.deepcopy(original), [theirs(), *callbacks][::order]
        lightning_trainer(tmp_path / folder, *callbacks, max_epochs=4).fit(model, loader)
        saved = torch.load(tmp_path / folder / "step=36.ckpt", weights_only=False)
        ends.append((weights(model), saved["state_dict"]))
    close(*ends, 0)
    assert not torch.equal(weights(model), weights(original))


class Adversaries(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.generator, self.critic, self.automatic_optimization = nn.Linear(5, 5), mlp(), False

    def play(self, x, optimizers, before_step=lambda index: None):
        for index, optimizer in enumerate(optimizers):
            optimizer.zero_grad()
            (self.critic(self.generator(x)).sin().mean() * (-1) ** index).backward()
            before_step(index)
            optimizer.step()

    def training_step(self, batch):
        self.play(batch["x"], self.optimizers())

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.01) for part in self.children()]


def test_two_callbacks_in_one_lightning_trainer(tmp_path):
    makers = [lambda m: KFAC(m.generator, alpha=0.5), lambda m: EKFAC(m.critic, **NUMERIC)]
    model, loader = Adversaries(), DataLoader(examples()[: BATCH * STEPS], BATCH)
    twin = copy.deepcopy(model)
    preconditioners, optimizers = [make(twin) for make in makers], twin.configure_optimizers()
    for batch in [*loader, *loader]:
        twin.play(batch["x"], optimizers, lambda index: preconditioners[index].step())
    for net, resume in (model, None), (Adversaries(), tmp_path / "step=12.ckpt"):
        trainer = lightning_trainer(tmp_path, *map(LightningCallback, makers), max_steps=24)
        trainer.fit(net, loader, ckpt_path=resume, weights_only=True)
        close(weights(net), weights(twin), 1e-6)

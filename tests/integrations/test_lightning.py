import copy
import functools
import logging
import random
import signal
import tempfile
import time
import uuid
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from omegaconf import DictConfig, OmegaConf

import netwright as nw
from netwright._state import _environment
from netwright.errors import ArgumentError, CheckpointError
from netwright.integrations._stock_lightning import adopt
from netwright.integrations.lightning import ArchiveIO, load_from_checkpoint
from tests.integrations import lightning_runs
from tests.integrations.lightning_runs import Model, Noisy, Signal, fit, last
from tests.processes import finish

pytestmark = lightning_runs.ONLY_LIGHTNING_WARNS


class Normed(Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.layers[0] = torch.nn.Sequential(self.layers[0], torch.nn.BatchNorm1d(8))


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[0], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.layers[0], optimizer)
            module.layers[1].eval()


class Rebuilding(Model):
    """Its data depends on when, and under which random numbers, the loaders were built."""

    def train_dataloader(self):
        return nw.DataLoader(Noisy(20, self.current_epoch + torch.rand(())), 4, shuffle=True)

    def val_dataloader(self):
        return nw.DataLoader(Noisy(4), 4)

    def validation_step(self, batch, index):
        self.log("loss", batch.sum())
        self.layers[0].bias.data += 0.01 * batch.sum()


class Logging(Model):
    """Its weights take up what it logs over an epoch, and what its last hooks do."""

    def __init__(self):
        super().__init__()
        self.mean, self.checked = torchmetrics.MeanMetric(), torchmetrics.SumMetric()
        self.register_buffer("trace", torch.zeros(()))

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.mean(loss)
        self.log_dict({"sum": loss, "mean": self.mean}, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.checked(torch.rand(()))
        self.log("loss", self.checked)

    def on_train_batch_end(self, outputs, batch, index):
        self.trace += outputs["loss"]

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.trace += self.trainer.callback_metrics["loss"]

    def on_train_epoch_end(self):
        self.trace += self.trainer.callback_metrics["sum"] + self.trainer.callback_metrics["mean"]


class GivingUp(Model):
    def on_validation_epoch_end(self):
        self.trainer.should_stop |= self.global_step == 7


class Forgetful(pl.Callback):
    """Steers the run by all sorts of attributes, and has no state dict."""

    def __init__(self):
        self.batches = self.validated = 0
        self.noise = random.Random(0)
        self.is_hooked = False

    def on_train_start(self, trainer, module):
        self.average = copy.deepcopy(module.layers[2])
        self.last = None

    def on_validation_batch_end(self, *_):
        self.validated += 1  # in the sanity check too

    def on_train_batch_start(self, trainer, module, *_):
        if not self.is_hooked:
            self.hook = module.layers[2].register_forward_hook(lambda *seen: seen[-1] * 0.9)
            self.is_hooked = True

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.batches += 1
        bias = module.layers[2].bias.data
        self.average.bias.data.lerp_(bias, 0.5)
        bias += 0.01 * (self.batches + self.validated + self.noise.random() + self.average.bias)
        bias += 0 if self.last is None else 0.01 * self.last
        self.last = outputs["loss"]


class Remembering(Model):
    def __init__(self):
        super().__init__()
        self.losses = []

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"].item())
        self.layers[2].bias.data += 0.001 * sum(self.losses)


def averaging():
    return [callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=3)]


RUNS = {
    "accumulation": {"accumulate_grad_batches": 2, "schedule": "cycle"},
    "accumulation by epoch": {"extra": lambda: [callbacks.GradientAccumulationScheduler({1: 3})]},
    "float64": {"precision": 64, "max_epochs": 2},
    "max_steps": {"max_steps": 13, "schedule": "epoch", "limit_val_batches": 0},
    "validation within an epoch": {"val_check_interval": 2, "schedule": "plateau"},
    "validation across epochs": {"val_check_interval": 3, "check_val_every_n_epoch": None},
    "limit": {"limit_train_batches": 3, "schedule": "plateau"},
    "unsized": {"loader": "unsized", "schedule": "plateau"},
    "unsized, estimated": {"loader": "unsized", "schedule": "cycle", "max_steps": 12},
    "two loaders": {"loader": "two"},
    "reloaded": {"kind": Rebuilding, "reload_dataloaders_every_n_epochs": 1},
    "reloaded at times": {"kind": Rebuilding, "reload_dataloaders_every_n_epochs": 2},
    "fine-tuning": {"kind": Normed, "extra": lambda: [Unfreezing()]},
    "swa": {"kind": Normed, "extra": averaging, "schedule": "epoch", "limit_val_batches": 0},
    "ema": {"extra": lambda: [callbacks.EMAWeightAveraging(decay=0.7)]},
    "pruning": {"extra": lambda: [callbacks.ModelPruning("l1_unstructured", amount=0.2)]},
    "pruning for good": {
        "extra": lambda: [
            callbacks.ModelPruning(
                "l1_unstructured",
                amount=0.2,
                make_pruning_permanent=False,
                use_lottery_ticket_hypothesis=False,
            )
        ]
    },
    "plain attributes": {"kind": Remembering, "extra": lambda: [Forgetful()]},
    "logged sums": {"kind": Logging},
    "out of patience": {
        "extra": lambda: [callbacks.EarlyStopping("loss", min_delta=9, patience=1)]
    },
    "stopped by validation": {"kind": GivingUp, "val_check_interval": 2},
}


def differing(folder, *, thorough=False, **options):
    """Resume from within, and from each end of, the second epoch and the last."""
    expected = fit(folder / "whole", **options)
    files = sorted(folder.glob("whole/*.ckpt"))
    if not thorough:
        second = sorted(folder.glob("whole/batch-1-*"))
        ends = [max(folder.glob(f"whole/{k}-*"), default=second[0]) for k in ("batch", "epoch")]
        kinds = [min(folder.glob(f"whole/{k}-1*"), default=second[0]) for k in ("val", "epoch")]
        files = sorted({second[0], second[-1], *ends, *kinds})
    assert len(files) > 2
    results = {file.name: fit(folder / "again", file, save=None, **options) for file in files}
    return [name for name, found in results.items() if not is_same(found, expected)]


@functools.cache
def unbroken(**options):
    with tempfile.TemporaryDirectory() as folder:
        return fit(Path(folder), save=None, **options)


def is_same(found, expected):
    return all(map(torch.equal, found.values(), expected.values()))


VARIANTS = {"validation across epochs", "unsized, estimated", "reloaded", "pruning for good", "ema"}


@pytest.mark.parametrize(
    ("run", "thorough"),
    [(run, False) for run in RUNS if run not in VARIANTS]
    + [pytest.param(run, True, marks=pytest.mark.soak) for run in RUNS],
)
def test_checkpoints_resume_bit_for_bit(run, thorough, tmp_path):
    assert differing(tmp_path, thorough=thorough, **RUNS[run]) == []


def test_without_the_callback_they_do_not(tmp_path):
    assert len(differing(tmp_path, exact=False)) > 2


@pytest.mark.parametrize("run", ["unsized", "logged sums", "plain attributes"])
def test_a_resumed_run_resumes_again(run, tmp_path):
    expected = fit(tmp_path / "first", **RUNS[run])
    fit(tmp_path / "second", tmp_path / "first/batch-0-4.ckpt", **RUNS[run])
    for name in "val-0-5", "epoch-0", "batch-1-0":
        assert is_same(
            fit(tmp_path, tmp_path / f"second/{name}.ckpt", save=None, **RUNS[run]), expected
        )


class Interrupting(callbacks.Checkpoint):
    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step == 9:
            trainer.save_checkpoint(trainer.default_root_dir + "/begun.ckpt")
            trainer.should_stop = True  # as a time limit does

    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(trainer.default_root_dir + "/limit.ckpt")


@pytest.mark.parametrize("loader", ["sized", "unsized"])
def test_a_batch_that_had_begun_runs_again_and_a_time_limit_is_not_final(loader, tmp_path):
    expected = unbroken(loader=loader)
    fit(tmp_path, save=lambda _: [Interrupting()], loader=loader)
    for name in "begun", "limit":
        assert is_same(fit(tmp_path, tmp_path / f"{name}.ckpt", save=None, loader=loader), expected)


def test_signals_within_a_step_save_after_it(tmp_path, monkeypatch):
    expected = unbroken()
    for number in signal.SIGTERM, signal.SIGUSR1:
        with pytest.raises(SystemExit):
            fit(tmp_path / number.name, save=last, extra=lambda n=number: [Signal(n, 6)])
        assert nw.load(file := tmp_path / number.name / "last.ckpt", key="global_step") == 7
        assert is_same(fit(tmp_path, file, save=None), expected)
        assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL

    requeued = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(pl.trainer.connectors.signal_connector, "call", requeued.append)
    slurm = {"plugins": [SLURMEnvironment()], "extra": lambda: [Signal(signal.SIGUSR1, 6)]}
    monkeypatch.setattr(SLURMEnvironment, "global_rank", lambda _: 0)
    fit(tmp_path / "slurm", save=None, **slurm)
    assert requeued == [["scontrol", "requeue", "7"]]
    assert is_same(fit(tmp_path, tmp_path / "slurm/hpc_ckpt_1.ckpt", save=None), expected)


class Frozen(Model):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Linear(1000, 1000).requires_grad_(False)


def test_incremental_files_hold_what_changed(tmp_path):
    def saver(folder):
        return [callbacks.ModelCheckpoint(folder, every_n_train_steps=2, save_last=True)]

    options = {"kind": Frozen, "incremental": True, "save": saver}
    fit(tmp_path / "run", max_steps=6, **options)
    resumed = fit(tmp_path / "run", "last", max_steps=8, **options)
    assert is_same(resumed, fit(tmp_path, kind=Frozen, save=None, max_steps=8))
    base, *files = sorted(tmp_path.glob("run/[!.]*"))
    assert [file.name for file in files] == ["epoch=1-step=8.ckpt", "last.ckpt"]
    assert max(file.stat().st_size for file in files) < base.stat().st_size / 20
    assert is_same(load_from_checkpoint(Frozen, files[0]).state_dict(), resumed)


class Configured(Model):
    def __init__(self, config):
        super(Model, self).__init__()
        self.save_hyperparameters(config)
        self.layers = torch.nn.Linear(config.sizes[0], config.width)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), **self.hparams.adam)


class Nested(Configured):
    def __init__(self, config, note="none"):
        super().__init__(config)
        del self._hparams
        self.save_hyperparameters()

    def train_dataloader(self):
        return nw.DataLoader(Noisy(), 4)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), **self.hparams.config.adam)


@pytest.mark.parametrize("kind", [Configured, Nested])
def test_omegaconf_and_load_from_checkpoint(kind, tmp_path, caplog):
    text = "{loader: sized, sizes: [4], width: '${sizes[0]}', adam: {betas: [0.5, 0.75]}}"
    options = {"kind": lambda: kind(OmegaConf.create(text)), "max_steps": 2}
    with caplog.at_level(logging.INFO, "netwright"):
        weights = fit(tmp_path, **options)
        assert is_same(fit(tmp_path, tmp_path / "batch-0-0.ckpt", save=None, **options), weights)
    assert f"saved {tmp_path}/batch-0-1.ckpt (" in caplog.text
    assert f"restored {tmp_path}/batch-0-0.ckpt (step 1)" in caplog.text
    file = tmp_path / "batch-0-1.ckpt"
    assert is_same(nw.load(file, key="state_dict"), weights)
    model = load_from_checkpoint(kind, file)
    config = model.hparams.get("config", model.hparams)
    assert (type(config), config.width) == (DictConfig, 4)
    assert is_same(model.state_dict(), weights)


@pytest.mark.parametrize("name", ["_instantiator", "_class_path"])
def test_load_from_checkpoint_imports_nothing_that_a_file_names(name, tmp_path):
    nw.save({"hyper_parameters": {name: "never_imported.build"}}, tmp_path / "a.ckpt")
    with pytest.raises(CheckpointError, match="names code to run"):
        load_from_checkpoint(Model, tmp_path / "a.ckpt")


class Thawing(Model):
    def on_train_start(self):
        self.layers[0].requires_grad_(False)

    def on_train_batch_start(self, batch, index):
        self.layers[0].requires_grad_(self.global_step > 0)


def test_a_torch_loader_resumes_at_an_epochs_end_and_is_refused_within_one(tmp_path):
    options = {"loader": "stock", "max_epochs": 2}
    expected = fit(tmp_path, save=None, **options)
    with pytest.raises(SystemExit):
        fit(tmp_path / "a", save=best, extra=lambda: [Signal(signal.SIGTERM, 6)], **options)
    assert [checkpoint.step for checkpoint in nw.checkpoints(tmp_path / "a")] == [5]
    assert is_same(fit(tmp_path / "a", "last", save=best, **options), expected)

    def by_step(folder):
        return [callbacks.ModelCheckpoint(folder, every_n_train_steps=2)]

    with pytest.raises(CheckpointError, match="nw.DataLoader.*exact=False"):
        fit(tmp_path / "b", save=by_step, **options)
    assert not list(tmp_path.glob("b/*.ckpt"))
    with pytest.raises(CheckpointError, match="nw.DataLoader"):  # a saver of the user's own
        fit(tmp_path / "c", **options)
    assert [file.name for file in tmp_path.glob("c/*.ckpt")] == ["batch-0-0.ckpt"]
    assert is_same(
        fit(tmp_path / "d", save=by_step, resuming={"exact": False}, **options), expected
    )


def test_saving_on_an_exception_is_refused(tmp_path):
    with pytest.warns(match="ckpt_path"), pytest.raises(CheckpointError, match="within a training"):
        fit(tmp_path, save=lambda folder: [callbacks.OnExceptionCheckpoint(folder)])


def best(folder):
    return [callbacks.ModelCheckpoint(folder)]


def test_last_finds_the_run_in_the_default_folder(tmp_path):
    def start(**options):
        logger = CSVLogger(tmp_path, **options.pop("logger", {}))
        return fit(tmp_path, "last", logger=logger, save=lambda _: best(None), seed=0, **options)

    for step in 2, 8:
        with pytest.raises(SystemExit):
            start(extra=lambda step=step: [Signal(signal.SIGTERM, step)])
    other = tmp_path / "lightning_logs/version_7/checkpoints"
    assert is_same(start(), unbroken())
    (folder,) = tmp_path.glob("lightning_logs/*/checkpoints")
    assert [checkpoint.step for checkpoint in nw.checkpoints(folder)][-1] == 15
    start(logger={"version": 7}, max_epochs=1)  # a version that the script names is another run
    assert [checkpoint.step for checkpoint in nw.checkpoints(other)] == [5, 5]


def test_last_passes_over_weights_alone_and_follows_a_return_to_an_earlier_step(tmp_path):
    def savers(folder):
        every = {"every_n_train_steps": 3, "save_top_k": -1, "save_last": True}
        return [callbacks.ModelCheckpoint(folder, "{step}", **every)]

    def resumed_at(save, **options):
        seen = []
        hook = callbacks.LambdaCallback(on_train_start=lambda t, _: seen.append(t.global_step))
        fit(tmp_path, "last", save=save, extra=lambda: [hook], max_steps=11, **options)
        return seen[0]

    fit(tmp_path, save=savers, max_steps=9)
    fit(tmp_path, tmp_path / "step=3.ckpt", save=savers, max_steps=4)
    assert resumed_at(savers) == 4
    for file in tmp_path.glob("last*"):
        file.unlink()
    ArchiveIO().save_checkpoint({"global_step": 99, "state_dict": {}}, tmp_path / "weights.ckpt")
    assert resumed_at(best) == 9


@pytest.mark.parametrize(
    ("limit", "save_last"),
    [
        ("time", False),
        ("steps", True),
        pytest.param("time", True, marks=pytest.mark.soak),
        pytest.param("steps", False, marks=pytest.mark.soak),
    ],
)
def test_a_limit_within_an_epoch_loses_no_batch(limit, save_last, tmp_path):
    def stop(trainer, *_):
        trainer.should_stop |= trainer.global_step == 7

    def save(folder):
        return [callbacks.ModelCheckpoint(folder, save_last=save_last)]

    timer = {"extra": lambda: [callbacks.LambdaCallback(on_train_batch_end=stop)]}
    fit(tmp_path, save=save, **timer if limit == "time" else {"max_steps": 7})
    assert is_same(fit(tmp_path, "last", save=save), unbroken())


class Budget(pl.Callback):
    """Allows each start seven batches."""

    def __init__(self):
        self.taken = 0

    def on_train_batch_end(self, trainer, *_):
        self.taken += 1
        trainer.should_stop |= self.taken >= 7


class Recording(pl.Callback):
    def __init__(self, label):
        self.label = label
        self.steps = []

    def on_train_start(self, *_):
        self.began = time.time_ns()

    def on_train_batch_end(self, trainer, *_):
        self.steps.append((self.label, trainer.global_step))


def test_settings_start_times_logs_and_budgets_are_of_this_start(tmp_path):
    first, second = Recording("first"), Recording("second")
    fit(tmp_path, "last", save=best, extra=lambda: [Budget(), first])
    fit(tmp_path, "last", save=best, extra=lambda: [Budget(), second])
    assert second.steps == [("second", step) for step in range(8, 15)]
    assert second.began != first.began


def test_last_ckpt_is_the_end_of_the_run_and_from_before_its_last_hooks(tmp_path):
    spoil = callbacks.LambdaCallback(on_train_end=lambda _, m: m.layers[0].bias.data.zero_())
    fit(tmp_path, save=best, max_epochs=2, resuming={"every": 3}, extra=lambda: [spoil])
    assert nw.load(tmp_path / "last.ckpt", key="global_step") == 10
    assert is_same(fit(tmp_path, "last", save=best), unbroken())


def test_pruning_spares_what_the_user_links_to(tmp_path):
    (tmp_path / "good").symlink_to("step=2.ckpt")
    saver = callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_last="link")
    fit(tmp_path, save=lambda _: [saver], max_epochs=1)
    assert sorted(file.stem for file in tmp_path.glob("*.ckpt")) == ["last", "step=2", "step=5"]


def test_a_longer_schedule_needs_amend(tmp_path):
    options = {"schedule": "cycle", "save": best}
    fit(tmp_path, max_epochs=1, **options)
    with pytest.raises(CheckpointError, match=r"(?s)was 5, and is now 15.*\['schedulers'\]"):
        fit(tmp_path, "last", **options)
    with pytest.raises(ArgumentError, match="'schedulers'"):
        fit(tmp_path, "last", resuming={"amend": ["scheduler"]}, **options)
    fit(tmp_path, "last", resuming={"amend": ["schedulers"]}, **options)
    (saved,) = nw.load(tmp_path, key="lr_schedulers")
    assert (saved["last_epoch"], saved["total_steps"]) == (15, 15)


class Probing(Model):
    def on_train_start(self):
        self.second = torch.optim.Adam([torch.zeros(1, requires_grad=True)])

    def on_train_batch_end(self, *_):
        self.second.param_groups[0]["params"][0].sum().backward()
        self.second.step()


def test_an_optimizer_that_lightning_does_not_know_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="self.second.*configure_optimizers"):
        fit(tmp_path, kind=Probing, save=best)
    assert not list(tmp_path.glob("*.ckpt"))


def test_a_hyperparameter_that_cannot_be_saved_is_refused_before_any_step(tmp_path):
    steps = []
    counter = callbacks.LambdaCallback(on_train_batch_start=lambda *_: steps.append(1))
    with pytest.raises(nw.NetwrightError, match="hyper_parameters.*loader"):
        fit(tmp_path, loader=Noisy(), save=best, extra=lambda: [counter])
    assert steps == []


def test_a_tuner_may_try_the_model_first(tmp_path):
    finder = callbacks.LearningRateFinder(num_training_steps=3, update_attr=False)
    fit(tmp_path, save=best, extra=lambda: [finder], max_epochs=1)
    assert [checkpoint.step for checkpoint in nw.checkpoints(tmp_path)] == [5, 5]


def test_a_password_in_the_savers_folder_is_not_stored():
    folder = f"memory://ada:tangerine@{uuid.uuid4().hex}/run"
    savers = []

    def save(_):
        savers.append(callbacks.ModelCheckpoint(folder, save_last=True))
        return savers[-1:]

    fit(None, save=save, max_epochs=1)
    assert "tangerine" not in repr(nw.load(folder))
    fit(None, "last", save=save, max_epochs=1)
    assert savers[0].best_model_path == savers[1].best_model_path != ""


def test_a_stock_run_is_adopted(tmp_path):
    def stock(folder, steps):
        pl.seed_everything(0)
        saver = callbacks.ModelCheckpoint(folder, every_n_train_steps=1, save_last=True)
        trainer = pl.Trainer(max_steps=steps, callbacks=[saver], **lightning_runs.QUIET)
        trainer.fit(model := Plain())
        return model.state_dict()

    expected = stock(tmp_path / "whole", 12)
    stock(run := tmp_path / "run", 7)
    before = {file: file.read_bytes() for file in run.iterdir()}
    options = {"kind": Plain, "max_steps": 12, "save": best}
    for path in "last", run / "last.ckpt":
        with pytest.raises(CheckpointError, match="netwright adopt"):
            fit(run, path, **options)
    path, not_held = adopt(str(run))
    assert (path, "random number" in not_held[1]) == (str(run / "adopted.ckpt"), True)
    assert all(file.read_bytes() == data for file, data in before.items())
    with pytest.raises(CheckpointError, match="already"):
        adopt(str(run))
    assert is_same(fit(run, "last", **options), expected)


def test_an_adopted_run_in_the_default_folder_gets_a_last_ckpt(tmp_path):
    pl.seed_everything(0)
    pl.Trainer(max_epochs=1, **lightning_runs.QUIET | {"logger": CSVLogger(tmp_path)}).fit(Plain())
    adopt(str(tmp_path))
    options = {"kind": Plain, "max_epochs": 2}
    weights = fit(
        tmp_path, "last", logger=CSVLogger(tmp_path), save=lambda _: best(None), **options
    )
    assert is_same(weights, unbroken(**options))
    file = tmp_path / "lightning_logs/version_0/checkpoints/last.ckpt"
    assert is_same(nw.load(file, key="state_dict"), weights)


class Plain(Model):
    """It draws no random numbers, so all that it needs is in a stock checkpoint."""

    def __init__(self):
        super().__init__()
        self.layers[1] = torch.nn.Identity()

    def train_dataloader(self):
        return nw.DataLoader(torch.arange(80.0).view(20, 4).sin(), 4)


def test_freezing_in_hooks_resumes(tmp_path):
    assert differing(tmp_path, kind=Thawing) == []


def test_no_message_shows_the_password_of_a_checkpoint(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    folder = "memory://ada:tangerine@host/warned"
    options = {"save": lambda _: [callbacks.ModelCheckpoint(folder, save_last=True)]}
    fit(None, max_epochs=1, **options)
    other = {**_environment.describe(), "torch": "9.0"}
    monkeypatch.setattr(_environment, "describe", lambda: other)
    with pytest.warns(UserWarning, match="was saved with|is not empty") as caught:
        fit(None, "last", max_epochs=2, **options)
    (ours,) = (str(each.message) for each in caught if "was saved with" in str(each.message))
    assert ours.startswith("memory://ada:***@host/warned")
    said = caplog.text + "".join(str(each.message) for each in caught)
    assert "Restored all states" in said
    assert "is not empty" in said
    assert "tangerine" not in said


def test_other_versions(tmp_path, monkeypatch):
    monkeypatch.setattr(pl, "__version__", "9.0.1")
    with pytest.warns(UserWarning, match="not 9.0.1"):
        fit(tmp_path, save=None, max_epochs=1)
    monkeypatch.delattr(pl.loops._TrainingEpochLoop, "_update_learning_rates")
    with pytest.raises(CheckpointError, match="9.0.1 has no .*_update_learning_rates"):
        fit(tmp_path, save=None)


def test_two_ranks(tmp_path):
    printed = finish(lightning_runs.__file__, tmp_path, ranks=2)
    assert printed.count("stopped 2") == 2
    assert "Add the callback" in printed

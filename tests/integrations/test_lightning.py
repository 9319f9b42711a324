import logging
import signal
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.environments import SLURMEnvironment
from omegaconf import DictConfig, OmegaConf

import netwright as nw
from netwright.errors import CheckpointError
from netwright.integrations.lightning import load_from_checkpoint
from tests.integrations import lightning_runs
from tests.integrations.lightning_runs import Model, Noisy, Signal, fit, last
from tests.processes import finish

pytestmark = pytest.mark.filterwarnings("ignore")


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
    "logged sums": {"kind": Logging},
    "out of patience": {
        "extra": lambda: [callbacks.EarlyStopping("loss", min_delta=9, patience=1)]
    },
    "stopped by validation": {"kind": GivingUp, "val_check_interval": 2},
}


def differing(folder, *, thorough=False, **options):
    """Resume from within, and from each end of, the second epoch and the last."""
    expected = fit(folder / "whole", **options)
    files = sorted(folder.glob("whole/*"))
    if not thorough:
        second = sorted(folder.glob("whole/batch-1-*"))
        ends = [max(folder.glob(f"whole/{k}-*"), default=second[0]) for k in ("batch", "epoch")]
        kinds = [min(folder.glob(f"whole/{k}-1*"), default=second[0]) for k in ("val", "epoch")]
        files = sorted({second[0], second[-1], *ends, *kinds})
    assert len(files) > 2
    results = {file.name: fit(folder / "again", file, save=None, **options) for file in files}
    return [name for name, found in results.items() if not is_same(found, expected)]


def is_same(found, expected):
    return all(map(torch.equal, found.values(), expected.values()))


@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.soak)])
@pytest.mark.parametrize("run", RUNS)
def test_checkpoints_resume_bit_for_bit(run, thorough, tmp_path):
    assert differing(tmp_path, thorough=thorough, **RUNS[run]) == []


def test_without_the_callback_they_do_not(tmp_path):
    assert len(differing(tmp_path, exact=False)) > 2


@pytest.mark.parametrize("run", ["unsized", "logged sums"])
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
    expected = fit(tmp_path, save=None, loader=loader)
    fit(tmp_path, save=lambda _: [Interrupting()], loader=loader)
    for name in "begun", "limit":
        assert is_same(fit(tmp_path, tmp_path / f"{name}.ckpt", save=None, loader=loader), expected)


def test_signals_within_a_step_save_after_it(tmp_path, monkeypatch):
    expected = fit(tmp_path, save=None)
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
    base, *files = sorted((tmp_path / "run").iterdir())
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


class Thawing(Model):
    def on_train_start(self):
        self.layers[0].requires_grad_(False)

    def on_train_batch_start(self, batch, index):
        self.layers[0].requires_grad_(self.global_step > 0)


def test_warnings_and_other_versions(tmp_path, monkeypatch):
    def ours(**options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(tmp_path, max_epochs=1, **options)
        return [str(warning.message) for warning in caught if "netwright" in warning.filename]

    assert ours() == ours(loader="stock", save=last) == []
    assert ours(kind=Thawing) == ours(kind=Thawing, resume=tmp_path / "batch-0-2.ckpt") == []
    (message,) = ours(loader="stock")
    assert "nw.DataLoader" in message
    monkeypatch.setattr(pl, "__version__", "9.0.1")
    assert "not 9.0.1" in ours(save=None)[0]
    monkeypatch.delattr(pl.loops._TrainingEpochLoop, "_update_learning_rates")
    with pytest.raises(CheckpointError, match="9.0.1 has no .*_update_learning_rates"):
        ours()


def test_two_ranks(tmp_path):
    printed = finish(lightning_runs.__file__, tmp_path, ranks=2)
    assert printed.count("stopped 2") == 2
    assert "Add the callback" in printed

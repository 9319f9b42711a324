"""A small Lightning run in which every hook, batch and validation draws random numbers."""

import os
import signal
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import netwright as nw
from netwright.integrations.lightning import ArchiveIO, ExactResume

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
ONLY_LIGHTNING_WARNS = pytest.mark.filterwarnings(
    "error",
    "ignore:.*LeafSpec",
    "ignore:.*does not have many workers",
    "ignore:Checkpoint directory .* is not empty",
    "ignore:Be aware that when using `ckpt_path`",
    "ignore:You're resuming from a checkpoint that ended before",
    "ignore:The number of training batches",
    "ignore:The dirpath has changed",
)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size=20, shift=0):
        self.size, self.shift = size, shift

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.full((4,), index / 10 + self.shift) + torch.randn(4)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(20))


LOADERS = {
    "sized": lambda: nw.DataLoader(Noisy(), 4, shuffle=True),
    "unsized": lambda: nw.DataLoader(Stream(), 4),
    "two": lambda: [nw.DataLoader(Noisy(size), 4, shuffle=True) for size in (20, 8)],
    "stock": lambda: torch.utils.data.DataLoader(Noisy(), 4),
}


class Model(pl.LightningModule):
    def __init__(self, loader="sized", schedule="step"):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 4)
        )

    def train_dataloader(self):
        return LOADERS[self.hparams.loader]()

    def val_dataloader(self):
        return torch.utils.data.DataLoader(Noisy(4), 4)

    def training_step(self, batch, index):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        return (self.layers(batch) - batch).square().mean()

    def validation_step(self, batch, index):
        self.log("loss", torch.rand(()), sync_dist=True)

    def on_train_epoch_start(self):
        torch.rand(1)

    on_train_epoch_end = on_train_start = on_train_epoch_start

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer, schedulers = torch.optim.Adam(trained, 0.01), torch.optim.lr_scheduler
        if self.hparams.schedule == "plateau":
            scheduler = schedulers.ReduceLROnPlateau(
                optimizer, patience=0, threshold=0.99, factor=0.5
            )
            return [optimizer], [{"scheduler": scheduler, "monitor": "loss"}]
        if self.hparams.schedule == "cycle":
            scheduler = schedulers.OneCycleLR(
                optimizer, 0.01, self.trainer.estimated_stepping_batches
            )
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
        scheduler = schedulers.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": self.hparams.schedule}]


class EveryBatch(pl.callbacks.Checkpoint):
    """Saves between the optimizer's steps too, as a checkpoint by time can."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        trainer.save_checkpoint(self.folder / f"batch-{trainer.current_epoch}-{index}.ckpt")


class Signal(pl.Callback):
    """Signals the last rank between the backward pass and the optimizer's step."""

    def __init__(self, number, step):
        self.number, self.step = number, step

    def on_after_backward(self, trainer, module):
        if trainer.global_step == self.step and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), self.number)


def savers(folder):
    every = {"dirpath": folder, "save_top_k": -1, "auto_insert_metric_name": False}
    validation = {"every_n_train_steps": 0, "every_n_epochs": 1, "monitor": "loss"}
    return [
        EveryBatch(folder),
        ModelCheckpoint(filename="epoch-{epoch}", save_on_train_epoch_end=True, **every),
        ModelCheckpoint(
            filename="val-{epoch}-{step}", save_on_train_epoch_end=False, **validation, **every
        ),
    ]


def last(folder):
    return [ModelCheckpoint(folder, save_last=True, save_top_k=0)]


def fit(folder, resume=None, *, kind=Model, exact=True, extra=list, save=savers, **options):
    pl.seed_everything(options.pop("seed", 1 if resume else 0), verbose=False)
    model = kind(**{name: options.pop(name) for name in ("loader", "schedule") if name in options})
    options = ({} if "max_steps" in options else {"max_epochs": 3}) | options
    ours = [ExactResume(**options.pop("resuming", {}))] if exact else []
    callbacks = [*ours, *extra(), *(save(folder) if save else [])]
    plugins = [
        ArchiveIO(incremental=options.pop("incremental", False)),
        *options.pop("plugins", ()),
    ]
    trainer = pl.Trainer(
        accelerator="cpu",
        plugins=plugins,
        callbacks=callbacks,
        enable_checkpointing=bool(save),
        default_root_dir=folder,
        **QUIET | options,
    )
    trainer.fit(model, ckpt_path=resume)
    return model.state_dict()


if __name__ == "__main__":  # under torchrun
    folder, ddp = Path(sys.argv[1]), {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2}
    expected = fit(folder / "whole", **ddp)
    assert len(list(folder.glob("whole/batch-0-*"))) == 3  # 20 samples, sharded once
    try:
        fit(folder / "stopped", save=last, extra=lambda: [Signal(signal.SIGTERM, 2)], **ddp)
    except SystemExit:
        print("stopped", nw.load(folder / "stopped/last.ckpt", key="global_step"))
    for name in "whole/batch-1-0", "whole/val-0-2", "whole/epoch-1", "stopped/last":
        resumed = fit(folder / "again", folder / f"{name}.ckpt", save=None, **ddp)
        torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    try:
        fit(folder / "unaided", exact=False, **ddp)
    except nw.NetwrightError as error:
        print(error)

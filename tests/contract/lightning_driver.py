import os

import lightning.pytorch as pl
import torch

import netwright as nw
from netwright.integrations.lightning import ArchiveIO, ExactResume
from tests.contract.drivers import Network, Noisy


class Module(pl.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.network = Network()
        self.lr = run.lr
        self.during = run.during

    def training_step(self, batch, index):
        return self.network(**batch)["loss"]

    def on_after_backward(self):
        self.during(self.global_step + 1, self.network)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        return nw.DataLoader(Noisy(), 4, shuffle=True, seed=0)


def train(folder, run):
    module = Module(run)
    newest = {"monitor": "step", "mode": "max", "save_top_k": run.keep}
    saver = pl.callbacks.ModelCheckpoint(str(folder), "{step}", every_n_train_steps=2, **newest)
    ranks = (
        {"devices": int(os.environ["WORLD_SIZE"]), "strategy": "ddp"}
        if "RANK" in os.environ
        else {}
    )
    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=run.steps,
        plugins=[ArchiveIO()],
        callbacks=[ExactResume(**run.options), saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **ranks,
    )
    trainer.fit(module, ckpt_path="last" if run.resume else None)
    return module.network

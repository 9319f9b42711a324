"""Shards, mixtures, token batches and `group_by_length`, under Lightning and the Trainer.

A run returns the samples that this rank trained on, batch by batch, with their augmentation.
"""

import json
import random
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import transformers

import netwright as nw
from netwright.integrations.lightning import ArchiveIO, ExactResume
from netwright.integrations.transformers import Trainer

SIZE = 24
LENGTHS = [1 + index * 7 % 5 for index in range(SIZE)]


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return {"input_ids": [range(SIZE)[index] + torch.rand(()).item() / 2] * LENGTHS[index]}


def collate(samples):
    return {"input_ids": torch.tensor([sample["input_ids"][0] for sample in samples])}


def dataset_of(kind):
    if kind != "shards":
        return Texts()
    parts = [range(9), range(9, 9), range(9, 11), range(11, SIZE)]
    sizes = map(len, parts)
    return nw.data.Shards(parts, lambda part: (Texts()[n] for n in part), sizes=sizes, buffer=5)


def sampler_of(kind):
    ranks = {"rank": dist.get_rank(), "world_size": 2} if dist.is_initialized() else {}
    if kind == "mixture":
        return nw.data.MixtureSampler([6, 18], [1, 3], SIZE, seed=0, **ranks)
    return nw.data.TokenBatchSampler(LENGTHS, 10, seed=0, **ranks) if kind == "tokens" else None


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, input_ids):
        self.seen.append(input_ids.tolist())
        return {"loss": (self.weight * input_ids).mean()}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def in_lightning(kind, folder, step=None):
    class Module(Model):
        def train_dataloader(self):
            order = {"batch_size": 2, "sampler": sampler_of(kind)}
            order = {"batch_sampler": order["sampler"]} if kind == "tokens" else order
            return nw.DataLoader(dataset_of(kind), collate_fn=collate, **order)

    saver = pl.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=0 if step else -1, every_n_train_steps=4
    )
    trainer = pl.Trainer(
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **({"devices": 2, "strategy": "ddp"} if dist.is_initialized() else {}),
        accelerator="cpu",
        max_epochs=2,
        plugins=[ArchiveIO()],
        callbacks=[ExactResume(), saver],
    )
    trainer.fit(model := Module(), ckpt_path=step and folder / f"step={step}.ckpt")
    return model.seen


def in_trainer(kind, folder, step=None):
    class WithSampler(Trainer):
        def _get_train_sampler(self, dataset=None):
            return sampler_of(kind) or super()._get_train_sampler(dataset)

    args = transformers.TrainingArguments(
        folder / f"from-{step}" if step else folder,
        per_device_train_batch_size=2 if dist.is_initialized() else 4,
        train_sampling_strategy=kind if kind == "group_by_length" else "random",
        num_train_epochs=2,
        save_steps=4,
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = WithSampler(model := Model(), args, collate, train_dataset=dataset_of(kind))
    trainer.train(step and str(folder / f"checkpoint-{step}"))
    return model.seen


def in_checkpointer(folder, stop, exact=True):
    """Shards again, with a collate function that has an RNG of its own on each rank."""
    rng, seen = random.Random(dist.get_rank() if dist.is_initialized() else 0), []
    loader = nw.DataLoader(dataset_of("shards"), 2, collate_fn=lambda b: rng.sample(b, len(b)))
    with nw.Checkpointer(folder, {"loader": loader}, exact=exact) as checkpoints:
        for batch in loader.batches(stop):
            seen.append([sample["input_ids"][0] for sample in batch])
            checkpoints.step()
    return seen


RUNS = [
    *((in_lightning, kind) for kind in ("shards", "mixture", "tokens")),
    *((in_trainer, kind) for kind in ("shards", "mixture", "tokens", "group_by_length")),
]


def check_resumes(train, kind, folder):
    seen = train(kind, folder)
    assert train(kind, folder, 8) == seen[8:], (train.__name__, kind)
    return seen


if __name__ == "__main__":  # under torchrun
    dist.init_process_group("gloo")
    for train, kind in RUNS:
        folder = Path(sys.argv[1], f"{train.__name__}-{kind}")
        seen = check_resumes(train, kind, folder)
        (folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(seen))
    seen = in_checkpointer(Path(sys.argv[1], "run"), 3)
    Path(sys.argv[1], f"rank-{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()

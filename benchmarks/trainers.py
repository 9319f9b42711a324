"""A step and a save in our Trainer and in Lightning with `ExactResume`, beside the stock code."""

import logging
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import redirect_stdout

import lightning.pytorch as pl
import torch
import transformers

import netwright as nw
from benchmarks.harness import publish
from netwright.integrations.lightning import ArchiveIO, ExactResume
from netwright.integrations.transformers import Trainer

# Width, layers, vocabulary, steps, and steps between two saves.
MODELS = {"tiny": (32, 2, 256, 100, 20), "larger": (512, 6, 16384, 6, 3)}
ROUNDS = 3
ROWS = 2


class Stopwatch:
    """Times whole turns of a training loop, and takes a save out of the turn that it falls in."""

    def __init__(self, clock=time.perf_counter):
        self.seconds = defaultdict(list)
        self._clock = clock
        self._last = None

    def lap(self, what: str | None) -> None:
        now = self._clock()
        if what:
            self.seconds[what].append(now - self._last)
        self._last = now


def in_trainer(model, rows, folder, every, watch, *, ours):
    class Laps(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            watch.lap("step" if state.global_step > 1 else None)

        def on_save(self, *_, **__):
            watch.lap("save")

    settings = {"save_steps": every, "save_total_limit": 1, "num_train_epochs": 1}
    settings |= {"per_device_train_batch_size": ROWS, "use_cpu": True, "disable_tqdm": True}
    args = transformers.TrainingArguments(folder, **settings)
    kind = Trainer if ours else transformers.Trainer
    kind(model, args, train_dataset=rows, callbacks=[Laps()]).train()


def in_lightning(model, rows, folder, every, watch, *, ours):
    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    class Saver(pl.callbacks.ModelCheckpoint):
        def on_train_batch_end(self, trainer, *arguments):
            watch.lap("step" if trainer.global_step > 1 else None)
            super().on_train_batch_end(trainer, *arguments)
            if trainer.global_step % every == 0:
                watch.lap("save")

    module = Module()
    module.model = model
    saver = Saver(folder, every_n_train_steps=every)
    trainer = pl.Trainer(
        max_epochs=1,
        plugins=[ArchiveIO()] if ours else [],
        callbacks=[ExactResume(), saver] if ours else [saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    kind = nw.DataLoader if ours else torch.utils.data.DataLoader
    trainer.fit(module, kind(rows, ROWS, shuffle=True))


def measure(train, size, rounds=ROUNDS, clock=time.perf_counter):
    width, layers, vocabulary, steps, every = MODELS[size]
    sizes = {"n_embd": width, "n_layer": layers, "n_head": 4, "vocab_size": vocabulary}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, n_positions=32))
    rows = [{"input_ids": x, "labels": x} for x in torch.randint(vocabulary, (steps * ROWS, 32))]
    stock, ours = Stopwatch(clock), Stopwatch(clock)
    for watch in [stock, ours] * rounds:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
            train(model, rows, folder, every, watch, ours=watch is ours)
    row = {"Parameters, millions": model.num_parameters() / 1e6}
    for what in "step", "save":
        theirs, own = (statistics.median(watch.seconds[what]) * 1e3 for watch in (stock, ours))
        row |= {f"Stock {what}, ms": theirs, f"Our {what}, ms": own}
        row[f"{what.title()} ×"] = theirs / own
    return row


def quieten() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.utils.logging.disable_progress_bar()


if __name__ == "__main__":
    quieten()
    torch.set_num_threads(1)
    publish(
        "trainers-1-step-and-save",
        title="A step and a save",
        method="""GPT-2 with AdamW, on 64 tokens a step and one thread. Our Trainer runs beside
        Transformers' own, and Lightning with `ExactResume`, `ArchiveIO` and `nw.DataLoader` beside
        Lightning with torch's loader. Both sides keep one checkpoint, through `save_total_limit` or
        `ModelCheckpoint`. Our saves are checksummed and flushed to the disk before they return.""",
        rows=[
            {"Run": f"{name}, {size}"} | measure(train, size)
            for name, train in {"Trainer": in_trainer, "Lightning": in_lightning}.items()
            for size in MODELS
        ],
        packages=["torch", "transformers", "lightning"],
    )

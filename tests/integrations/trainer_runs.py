"""Small runs of a language model with tied weights, dropout and random augmentation."""

import os
import signal
import sys
from pathlib import Path

import accelerate
import datasets
import torch
import transformers

import netwright as nw
from netwright.integrations.transformers import AcceleratorProgress, Trainer

fetched = []


def augmented(index):
    fetched.append(index)
    ids = (torch.arange(8) * index + torch.randint(2, (8,))) % 32
    return {"input_ids": ids, "labels": ids}


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return augmented(range(20)[index])


class Draws(transformers.TrainerCallback):
    def on_epoch_begin(self, *args, **kwargs):
        torch.rand(1)

    on_epoch_end = on_epoch_begin


class Signal(transformers.TrainerCallback):
    """Signals the last rank from one hook of a step."""

    def __init__(self, number, hook, step):
        def send(args, state, control, **_):
            if state.global_step == step and args.process_index == args.world_size - 1:
                os.kill(os.getpid(), number)

        setattr(self, hook, send)


def stream(shuffle=False):
    rows = datasets.Dataset.from_dict({"index": range(20)}).to_iterable_dataset(2)
    return (rows.shuffle(0, buffer_size=3) if shuffle else rows).map(
        augmented, input_columns="index", remove_columns="index"
    )


def model(seed):
    torch.manual_seed(seed)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8, "vocab_size": 32}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


def train(folder, resume=None, *, kind=Trainer, data=Texts, extra=list, own=None, **options):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "save_steps": 1}
    settings |= {
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "disable_tqdm": True,
        "use_cpu": True,
    }
    args = transformers.TrainingArguments(folder, **settings | options)
    trainer = kind(
        model(bool(resume)),
        args,
        train_dataset=data(),
        eval_dataset=Texts(),
        callbacks=[Draws(), *extra()],
        **own or {},
    )
    trainer.train(resume if resume in (None, True) else str(resume))
    return trainer.model.state_dict()


def accelerated(folder, stop):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    net, loader = model(0), nw.DataLoader(Texts(), 2, shuffle=True, seed=0)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    prepared = accelerator.prepare(net, optimizer, scheduler, loader)
    assert prepared[-1] is loader
    state = dict(zip(["model", "optimizer", "scheduler", "loader"], prepared, strict=True))
    with nw.Checkpointer(
        folder, state | {"progress": AcceleratorProgress(accelerator)}
    ) as checkpoints:
        for batch in loader.batches(stop):
            with accelerator.accumulate(state["model"]):
                accelerator.backward(state["model"](**batch).loss)
                state["optimizer"].step()
                state["scheduler"].step()
                state["optimizer"].zero_grad()
            checkpoints.step()
    return net.state_dict()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_accelerate(folder):
    for stop in 4, 8, 14:  # each between two steps of the optimizer
        weights = accelerated(folder / "stopped", stop)
    assert_identical(weights, accelerated(folder / "whole", 14))


def packed():
    return nw.data.Packed([[n % 30 + 1] * (n % 7 + 2) for n in range(60)], list, length=8)


if __name__ == "__main__":  # under torchrun
    root = Path(sys.argv[1])
    check_accelerate(root / "accelerate")
    for name, options in ("sized", {}), ("stream", {"data": stream, "max_steps": 4}):
        fetched.clear()
        expected = train(root / name, **options)
        torch.distributed.all_gather_object(shares := [None, None], fetched[:10])
        assert sorted(shares[0] + shares[1]) == list(range(20))  # sharded once
        for step in 1, 2:
            assert_identical(
                train(root / f"{name}-{step}", root / name / f"checkpoint-{step}", **options),
                expected,
            )
    # Each rank stands for a node: first with a disk of its own, and then with a shared one.
    rank, expected = torch.distributed.get_rank(), train(root / "whole", save_strategy="no")
    transformers.TrainingArguments.local_process_index = 0
    nodes = {"save_on_each_node": True, "save_total_limit": 2}
    for folder in root / f"node-{rank}", root / "shared":
        try:
            train(folder, extra=lambda: [Signal(signal.SIGTERM, "on_step_begin", 2)], **nodes)
        except SystemExit as stop:
            print("stopped", stop.code, *sorted(path.name for path in folder.glob("check*")))
        torch.distributed.barrier()
        if rank:  # as if it had been killed first
            (folder / "checkpoint-3/resume.safetensors").unlink()
        torch.distributed.barrier()
        assert_identical(train(folder, True, **nodes), expected)
    torch.distributed.destroy_process_group()

"""Train a small GPT to the same bits on any number of ranks, however often that number changes.

    python examples/small_gpt.py
    torchrun --standalone --nproc-per-node 3 examples/small_gpt.py

Both print the same hash. So does an elastic run that loses machines; on each of them, start:

    torchrun --nnodes 1:3 --max-restarts 9 --rdzv-backend c10d --rdzv-endpoint HOST \\
        examples/small_gpt.py

It learns the bytes of Python's own manual.
"""

import argparse
import hashlib
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import netwright as nw

LENGTH = 64


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(0.1),
        )

    def forward(self, x):
        parts = self.project(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width=64, layers=2, heads=4):
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(LENGTH, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for table in self.tokens, self.positions:
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        return F.linear(self.norm(self.blocks(x)), self.tokens.weight)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="runs/small_gpt", help="the run's folder")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    is_first = not dist.is_initialized() or dist.get_rank() == 0

    text = "".join(topics.values()).encode()
    rows = torch.tensor([*text]).unfold(0, LENGTH + 1, LENGTH)
    loader = nw.DataLoader(rows, batch_size=4, shuffle=True, seed=0, micro_batches=6)
    torch.manual_seed(0)
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    every = max(1, args.steps // 10)

    with nw.Checkpointer(args.out, state, every=every) as checkpoints:
        if is_first:
            ranks = os.environ.get("WORLD_SIZE", 1)
            print(f"{ranks} ranks, from step {checkpoints.steps}", flush=True)
        for step in loader.batches(args.steps):
            losses = []
            for ids in nw.accumulate(model, step):
                loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
                loss.backward()
                losses.append(loss.item())
            nw.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            checkpoints.step()
            if checkpoints.steps % every == 0:
                mean = step.sum(losses) / step.size
                if is_first:
                    print(f"step {checkpoints.steps}: loss {mean:.4f}", flush=True)

    if is_first:
        weights = nn.utils.parameters_to_vector(model.parameters()).detach()
        print("weights", hashlib.sha256(weights.numpy()).hexdigest(), flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Train a small GPT to the same bits on any number of ranks, however often that number changes.

    python examples/small_gpt.py
    torchrun --standalone --nproc-per-node 3 examples/small_gpt.py

Both print the same hash. So does an elastic run that loses machines; on each of them, start:

    torchrun --nnodes 1:3 --max-restarts 9 --rdzv-backend c10d --rdzv-endpoint HOST \\
        examples/small_gpt.py

It learns bytes from two folders of text: by default this manual, and a package of Python's own.
"""

import argparse
import email
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import netwright as nw

LENGTH = 64
END = 0


def paragraphs(path):
    return Path(path).read_bytes().split(b"\n\n")


def tokenize(paragraph):
    return [*paragraph, END] if paragraph.strip() else []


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

    def forward(self, x, mask):
        parts = self.project(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*parts, attn_mask=mask)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width=64, layers=2, heads=4):
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(LENGTH, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        for table in self.tokens, self.positions:
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids, positions):
        # A token attends to those before it in its own document.
        documents = (positions == 0).cumsum(1)
        mask = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
        x = self.tokens(ids) + self.positions(positions)
        for block in self.blocks:
            x = block(x, mask)
        return F.linear(self.norm(x), self.tokens.weight)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="runs/small_gpt", help="the run's folder")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--prose", default=Path(__file__).parents[1] / "docs/*.md", help="a glob")
    parser.add_argument("--code", default=Path(email.__file__).with_name("*.py"), help="a glob")
    args = parser.parse_args()

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    is_first = not dist.is_initialized() or dist.get_rank() == 0

    sources = {
        "prose": nw.data.Shards(args.prose, paragraphs),
        "code": nw.data.Shards(args.code, paragraphs),
    }
    rows = nw.data.Packed(sources, tokenize, length=LENGTH, weights={"prose": 0.7, "code": 0.3})
    loader = nw.DataLoader(rows, batch_size=4, seed=0, micro_batches=6)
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
            for batch in nw.accumulate(model, step):
                logits = model(batch["input_ids"], batch["position_ids"])
                loss = F.cross_entropy(
                    logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
                )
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
        print(loader.consumed())
        weights = nn.utils.parameters_to_vector(model.parameters()).detach()
        print("weights", hashlib.sha256(weights.numpy()).hexdigest(), flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Train a denoiser with FSDP2. Kill it and run it again: the weights come out the same.

    torchrun --standalone --nproc-per-node 2 examples/with_fsdp.py

It also resumes on another number of ranks, where the numbers then differ.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import netwright as nw

LENGTH = 128


class Waves(torch.utils.data.Dataset):
    def __len__(self):
        return 4096

    def __getitem__(self, index):
        return torch.sin(torch.arange(LENGTH) * (0.05 + index / 8192) + 6.3 * torch.rand(()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="runs/fsdp", help="the run's folder")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(LENGTH, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, LENGTH)
    )
    for part in model[0], model:
        fully_shard(part, mesh=mesh)
    torch.manual_seed(dist.get_rank())  # each rank draws noise and dropout of its own
    optimizer = torch.optim.AdamW(model.parameters())
    loader = nw.DataLoader(Waves(), batch_size=32, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    every = max(1, args.steps // 10)

    with nw.Checkpointer(args.out / "checkpoints", state, every=every) as checkpoints:
        for clean in loader.batches(args.steps):
            loss = nn.functional.mse_loss(model(clean + 0.5 * torch.randn_like(clean)), clean)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            checkpoints.step()
            if checkpoints.steps % every == 0 and dist.get_rank() == 0:
                print(f"step {checkpoints.steps}: loss {loss.item():.4f}", flush=True)

    weights = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
    if dist.get_rank() == 0:
        nw.save(weights, args.out / "weights.safetensors")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

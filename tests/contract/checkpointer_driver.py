import os

import torch

import netwright as nw
from tests.contract.drivers import Network, Noisy


def train(folder, run):
    model = wrapped = Network()
    if "RANK" in os.environ:
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), run.lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = nw.DataLoader(Noisy(), 4, shuffle=True, seed=0)
    state = {"model": wrapped, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    options = {"every": 2, "keep": run.keep} | run.options
    with nw.Checkpointer(folder, state, **options) as checkpoints:
        for batch in loader.batches(run.steps):
            wrapped(**batch)["loss"].backward()
            run.during(checkpoints.steps + 1, model)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            checkpoints.step()
    return model

"""Under torchrun: a collection in DDP trains as separate bags do, and the ranks stay equal."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import netwright as nw
from tests.embedding.reference import Separate

SHAPES = {"small": (3, 5), "large": (500, 16)}

dist.init_process_group("gloo")
for sparse, in_backward in (False, False), (True, False), (True, True):
    torch.manual_seed(0)
    together = nw.EmbeddingBagCollection(SHAPES, sparse=sparse)
    models = together, Separate(together)
    for model in models:
        optimizer = nw.embedding.SparseAdagrad(model.parameters(), eps=1, in_backward=in_backward)
        replica = DistributedDataParallel(model)
        torch.manual_seed(dist.get_rank())
        for _ in range(3):
            optimizer.zero_grad()
            ids = {name: torch.randint(rows, (8, 3)) for name, (rows, _) in SHAPES.items()}
            replica(ids).square().sum().backward()
            optimizer.step()
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        first = theirs.detach().clone()
        dist.broadcast(first, 0)
        assert torch.equal(ours, first), (sparse, in_backward)


def take_over(flags, bucket):
    """Stand where the all-reduce does, and leave a mark that any later hand would undo."""
    flags.append(bucket.buffer().is_coalesced())
    done = torch.futures.Future()
    done.set_result(bucket.buffer()._coalesced_(False))
    return done


# A gradient is finished before DDP's threads get it, and is not touched while they have it.
tables, flags = nw.EmbeddingBagCollection(SHAPES, sparse=True), []
tables(ids).sum().backward()
assert all(table.grad.is_coalesced() for table in tables.parameters())
tables.zero_grad()
replica = DistributedDataParallel(tables)
replica.register_comm_hook(flags, take_over)
replica(ids).sum().backward()
assert flags == [True, True]
assert not any(table.grad.is_coalesced() for table in tables.parameters())
assert not any(table._post_accumulate_grad_hooks for table in tables.parameters())
print("equal", flush=True)
dist.destroy_process_group()

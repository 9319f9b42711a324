"""Runs on several ranks, stopped and resumed. `python ranks.py SCENARIO FOLDER`."""

import functools
import gc
import logging
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import OrderedDict
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, parallel
from torch.nn.parallel import DistributedDataParallel

import netwright as nw
from netwright._state._internal import digest
from netwright.errors import CheckpointError
from netwright.store._chains._chain import Chain

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", ".*torch.jit")
    from torch.distributed.optim import ZeroRedundancyOptimizer

FOLDER = Path(sys.argv[2])
CPU = torch.device("cpu")


def on_ranks(count, *jobs):
    """Return, for each job, what it gives on each rank."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    store = Path(tempfile.mkdtemp(dir=FOLDER), "store").as_uri()

    def main(rank):
        torch.set_num_threads(1)
        warnings.filterwarnings("error", module="netwright|__main__")
        dist.init_process_group("gloo", store, rank=rank, world_size=count)
        try:
            results.put((rank, [job() for job in jobs]))
            dist.barrier()
        except BaseException:
            results.put((None, traceback.format_exc()))

    processes = [context.Process(target=main, args=(rank,), daemon=True) for rank in range(count)]
    found = {}
    for process in processes:
        process.start()
    for _ in processes:
        rank, found[rank] = results.get()
        assert rank is not None, found[rank]
    return [*zip(*(found[rank] for rank in range(count)), strict=True)]


def values(root, whole=False):
    """Return the tensors and numbers in a state as lists."""
    if hasattr(root, "state_dict"):
        root = getattr(root, "optim", root).state_dict()
    if isinstance(root, DTensor):
        root = root.full_tensor() if whole else root.to_local()
    if isinstance(root, dict):
        return {str(key).removeprefix("module."): values(v, whole) for key, v in root.items()}
    return root.tolist() if isinstance(root, torch.Tensor) else root


def train(name, build, stop, whole=False, **options):
    """`build` is a generator that yields the state, and then takes a step for each number sent."""
    torch.manual_seed(0)
    steps = build()
    state = next(steps)
    torch.manual_seed(1 + dist.get_rank())
    with suppress(KeyError), nw.Checkpointer(FOLDER / name, state, every=1, **options) as run:
        while run.steps < stop:
            steps.send(run.steps)
            run.step()
        raise KeyError
    return values(state, whole)


def is_exact(name, build, stops=(1, 2, 3, 4)):
    def job():
        *_, resumed = [train(name, build, stop) for stop in stops]
        assert resumed == train(f"{name}-unbroken", build, stops[-1]), name

    return job


def refused(name, build, match, **options):
    def job():
        with pytest.raises(CheckpointError, match=match):
            train(name, build, 0, **options)

    return job


class Centred(nn.Linear):
    """Its output depends on a buffer, on extra state and on an attribute, all by rank."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("centre", torch.zeros(sizes[0]))
        self.extra = self.last = 0.0

    def forward(self, inputs):
        outputs = super().forward(inputs - self.centre + self.extra - self.last)
        self.centre.lerp_(inputs.detach().mean(0).float(), 0.5)
        self.extra = self.extra / 2 + inputs.mean().item()
        self.last = inputs.max().item()
        return outputs

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def layers():
    return nn.Sequential(Centred(3, 33), nn.Tanh(), nn.Linear(33, 17), nn.Linear(17, 2))


def loop(wrap, optimizer=torch.optim.Adam, sync=None, bare=False, make=layers, shape=(4, 3)):
    """Accumulate two batches for each update, and keep the gradients until the next begins."""

    def build():
        model = wrap(module := make())
        updates = optimizer(model.parameters(), lr=0.01)
        step = yield {"model": module if bare else model, "optimizer": updates}
        while True:
            if not step % 2:
                updates.zero_grad()
            with (sync and sync(model, step % 2 == 1)) or nullcontext():
                model(torch.randn(shape)).square().mean().backward()
            if step % 2:
                updates.step()
            step = yield

    return build


def no_sync(model, is_last):
    return None if is_last else model.no_sync()


def fsdp_sync(model, is_last):
    model.set_requires_gradient_sync(is_last)


def ddp(**options):
    return functools.partial(DistributedDataParallel, **options)


def fsdp2(*shape, **options):
    def wrap(model):
        mesh = init_device_mesh(
            "cpu", shape or (dist.get_world_size(),), mesh_dim_names=tuple("ab"[: len(shape) or 1])
        )
        fully_shard(model[2], mesh=mesh, **options)
        return fully_shard(model, mesh=mesh, **options)

    return wrap


def zero(parameters, **settings):
    return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, **settings)


def tensor_parallel(model):
    plan = {
        "0": parallel.SequenceParallel(),
        "1": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "2": parallel.RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallel.parallelize_module(
        model, init_device_mesh("cpu", (dist.get_world_size(),)), plan
    )


def sequence_parallel(optimizer):
    def make():
        return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6), nn.Linear(6, 6))

    return loop(tensor_parallel, optimizer, make=make, shape=(2, 2, 6))


def stages():
    """Two pipeline stages under one name, each under FSDP2 on a mesh of its own."""
    mesh = init_device_mesh(
        "cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("stage", "data")
    )
    torch.manual_seed(mesh["stage"].get_local_rank())
    return loop(functools.partial(fully_shard, mesh=mesh["data"]), make=lambda: nn.Linear(3, 4))()


def stage_of(names):
    """A script in which each rank trains the layer that `names` has for it, or a lone one all."""

    def make():
        own = [names[dist.get_rank() % len(names)]] if dist.get_world_size() > 1 else names
        torch.manual_seed(dist.get_rank() % len(names))
        return nn.Sequential(OrderedDict((name, nn.Linear(3, 3)) for name in own))

    return loop(lambda model: model, make=make)


def pipeline():
    named, alike = stage_of(["first", "second"]), stage_of(["layer", "layer"])
    scripts = {"named": named, "alike": alike}

    def taken(name, **options):
        source = {"start_from": FOLDER / name, "take": ["model", "optimizer"]} | options
        return train(f"{name}-{dist.get_world_size()}", scripts[name], 0, **source)

    trained = on_ranks(2, *(functools.partial(train, *each, 3) for each in scripts.items()))
    assert on_ranks(2, *(functools.partial(taken, name) for name in scripts)) == trained

    (first, second), (one, other) = ([own["model"] for own in ranks] for ranks in trained)
    assert one != other
    assert values(nw.load(FOLDER / "alike", key="model")) == one
    assert values(nw.load(FOLDER / "named", key="model")) == first | second
    for command in ["convert"], ["average", "--last", "1"]:
        output = str(FOLDER / f"{command[0]}.safetensors")
        command += [FOLDER / "named", "--key", "model", "-o", output]
        subprocess.run([sys.executable, "-m", "netwright", *command], check=True)
        assert values(safetensors.torch.load_file(output)) == first | second

    cause = "differed among the 2 saved ranks"
    (whole,), *_ = on_ranks(
        1,
        lambda: taken("named", take=["model"])["model"],
        refused(
            "a", named, f"'optimizer' {cause}", start_from=FOLDER / "named", take=["optimizer"]
        ),
        refused("b", alike, f"'model' {cause}", start_from=FOLDER / "alike", take=["model"]),
    )
    assert whole == first | second


def own_rows(rows):
    """Equal tables, of which each rank later changes one value."""

    def build():
        table = nn.Embedding(rows, 8)
        step = yield {"table": table}
        while True:
            table.weight.data[rows // 3, 5] += (step > 1) * dist.get_rank() + 1
            step = yield

    return build


def data_parallel():
    def by_rank(parameters, lr):
        return torch.optim.SGD(parameters, lr * (1 + dist.get_rank()))

    class Sparse(nn.Sequential):
        def forward(self, inputs):
            return super().forward(inputs.argmax(1))

    def sparse():
        return Sparse(nn.Embedding(3, 33, sparse=True), nn.Linear(33, 17), nn.Linear(17, 2))

    on_ranks(
        3,
        is_exact("default", loop(ddp())),
        is_exact("bare", loop(ddp(bucket_cap_mb=0.001), sync=no_sync, bare=True)),
        is_exact("views", loop(ddp(gradient_as_bucket_view=True), sync=no_sync), (3, 4)),
        is_exact("static", loop(ddp(static_graph=True)), (2, 4)),
        is_exact("sparse", loop(ddp(), torch.optim.SGD, make=sparse), (1, 3, 4, 6)),
        is_exact("rates", loop(ddp(), by_rank), (3, 4)),
        is_exact("zero", loop(ddp(), zero), (3, 6)),
    )
    layers().load_state_dict(nw.load(FOLDER / "default", key="model"))
    adam = torch.optim.Adam(layers().parameters())
    adam.load_state_dict(nw.load(FOLDER / "zero", key="optimizer"))
    assert len(adam.state) == 6
    placement = nw.load(FOLDER / "default", key="netwright")["placement"]
    assert placement["model", "0.centre"] == "per rank"
    assert ("model", "0.weight") not in placement

    def share():
        state = next(steps := loop(ddp(), zero)())
        with nw.Checkpointer(FOLDER / "zero", state, every=None):
            own = state["optimizer"].optim.state
            steps.close()
            numbered = enumerate(state["model"].parameters())
            return {n: values(own[p]) for n, p in numbered if p in own}

    (shares,) = on_ranks(2, share)
    assert shares[0] | shares[1] == {n: values(s) for n, s in adam.state_dict()["state"].items()}


def sharded():
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    flat = functools.partial(FullyShardedDataParallel, device_id=CPU)

    def partial_sums():
        return train("partial", sequence_parallel(MOMENTUM), 4, whole=True)

    *_, (before, _), (moments, _) = on_ranks(
        2,
        is_exact("fsdp2", loop(fsdp2(), sync=fsdp_sync)),
        is_exact("mixed", loop(fsdp2(mp_policy=mixed), sync=fsdp_sync, make=plain_linear), (3, 4)),
        is_exact("sequence", sequence_parallel(MOMENTUM)),
        is_exact("flat", loop(flat, make=normed), (3, 4)),
        is_exact(
            "flat-named", loop(functools.partial(flat, use_orig_params=True), make=normed), (3, 4)
        ),
        is_exact("stages", stages, (3, 4)),
        partial_sums,
        lambda: train("fsdp2", loop(fsdp2()), 6, whole=True),
    )
    (after, *_), (resumed, *_), *_ = on_ranks(
        3,
        partial_sums,
        lambda: train("fsdp2", loop(fsdp2()), 6, whole=True),
        refused("flat", loop(lambda model: model, make=normed), "Resume on 2.*FSDP2"),
        refused("stages", loop(fsdp2(), make=normed), "differed among the 2 saved ranks"),
    )
    assert (after, resumed) == (before, moments)


def normed():
    return nn.Sequential(nn.Linear(3, 5, bias=False), nn.BatchNorm1d(5), nn.Linear(5, 2))


def plain_linear():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


def two_dimensions():
    def within_replicas(model, is_last):
        model.set_requires_all_reduce(is_last)

    def both(model):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["tensor"], plan)
        return fully_shard(model, mesh=mesh["data"])

    def make():
        return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4))

    *_, (before, *_) = on_ranks(
        4,
        is_exact("hybrid", loop(fsdp2(2, 2), sync=within_replicas), (3, 4)),
        is_exact("stages", stages, (3, 4)),
        is_exact("both", loop(both, sync=fsdp_sync, make=make), (3, 4)),
        lambda: train("both", loop(both, make=make), 4, whole=True),
    )
    ((alone,),) = on_ranks(1, lambda: train("both", loop(lambda model: model, make=make), 4))
    assert alone == before


def late_difference():
    def large():
        logging.getLogger("netwright").setLevel(logging.INFO)
        logging.getLogger("netwright").addHandler(logging.FileHandler(FOLDER / "log"))
        is_exact("large", own_rows(40_000), (3, 5))()

    on_ranks(2, is_exact("small", own_rows(1000)), large)
    assert "table.weight has begun to differ" in (FOLDER / "log").read_text()
    assert nw.checkpoints(FOLDER / "large-unbroken")[-1].step == 5
    cause = r"weights or optimizer state of \['table'\] differed"
    on_ranks(1, refused("small", own_rows(1000), cause, exact=False, amend=["table"]))


def fewer_and_more():
    class Memory(dict):
        state_dict, load_state_dict = dict.copy, dict.update

    def memory():
        yield {"seen": Memory(rows=torch.full((4,), 77.0 + dist.get_rank()))}
        while True:
            yield

    def gradient(name, stop):
        state = next(loop(ddp(), sync=no_sync)())
        train(name, loop(ddp(), sync=no_sync), stop)
        with suppress(KeyError), nw.Checkpointer(FOLDER / name, state):
            raise KeyError
        return state["model"].module[3].bias.grad.tolist()

    def noise():
        torch.manual_seed(0)
        loader = nw.DataLoader(range(8), micro_batches=4)
        with nw.Checkpointer(FOLDER / "noise", {"loader": loader}):
            return torch.rand(2).tolist()

    buffers, _, gradients = on_ranks(
        2,
        lambda: train("buffers", loop(ddp()), 2)["model"]["0.centre"],
        lambda: train("memory", memory, 1),
        lambda: gradient("gradients", 1),
    )
    *_, (mean,), (first,) = on_ranks(
        1,
        lambda: train("buffers", loop(ddp()), 8),
        refused("memory", memory, r"amend=\['seen'\]"),
        lambda: train("memory", memory, 6, amend=["seen"]),
        lambda: gradient("gradients", 1),
        noise,
    )
    assert mean == torch.tensor(gradients).mean(0).tolist()
    (lost,) = nw.load(FOLDER / "buffers", key="netwright.departed")
    assert lost["state"]["model"]["0.centre"].tolist() == buffers[1] != buffers[0]
    (lost,) = nw.load(FOLDER / "memory", key="netwright.departed")
    assert lost["state"]["seen"]["rows"].tolist() == [78] * 4
    torch.manual_seed(0)
    assert first == torch.rand(2).tolist()
    assert on_ranks(3, noise) == [(torch.rand(2).tolist(),) * 3]


def tables():
    def build(optimizer):
        sizes = {"a": (11, 4), "b": (2, 4), "h": (7, 4)}
        model = nw.EmbeddingBagCollection(sizes, sparse=True, hashed=["h"])
        if dist.get_world_size() > 1:
            nw.embedding.shard(model)
        updates = optimizer(model.parameters())
        yield {"model": model, "optimizer": updates}
        while True:
            updates.zero_grad()
            sums = model({name: torch.randint(rows, (3, 2)) for name, (rows, _) in sizes.items()})
            sums.square().sum().backward()
            updates.step()
            yield

    rowwise = functools.partial(nw.embedding.SparseAdagrad, rowwise=True)
    builds = {"adam": nw.embedding.SparseAdam, "rowwise": rowwise}
    builds = {name: functools.partial(build, optimizer) for name, optimizer in builds.items()}

    def jobs(stop):
        return [functools.partial(train, name, b, stop, whole=True) for name, b in builds.items()]

    before = on_ranks(2, *(is_exact(name, build) for name, build in builds.items()), *jobs(6))[2:]
    for count, stop in (3, 6), (1, 7), (2, 8):
        found = on_ranks(count, *jobs(stop - (stop > 6)), *jobs(stop))
        assert [each[0] for each in found[:2]] == [each[0] for each in before]
        before = found[2:]


def from_one_process():
    """Tables that one process has saved whole are read a few rows at a time."""

    def build():
        sizes = {"dealt": (9001, 32), "hashed": (9003, 32)}
        model = nw.EmbeddingBagCollection(sizes, sparse=True, hashed=["hashed"])
        if dist.get_world_size() > 1:
            nw.embedding.shard(model)
        updates = nw.embedding.SparseAdam(model.parameters())
        yield {"model": model, "optimizer": updates}
        while True:
            model({name: torch.randint(9001, (9, 2)) for name in sizes}).square().sum().backward()
            updates.step()
            yield

    def job():
        sizes, read = [0], Chain.read

        def noting(chain, targets, **options):
            sizes.extend(map(len, targets.values()))
            read(chain, targets, **options)

        Chain.read = noting
        return digest(train("run", build, 3, whole=True, incremental=True)), max(sizes)

    (((saved, _),),) = on_ranks(1, job)
    for restored, largest in on_ranks(2, job)[0]:
        assert restored == saved
        assert 0 < largest < 9001 * 32


MOMENTUM = functools.partial(torch.optim.SGD, momentum=0.9)
GOLDEN = {
    "v2": {
        "ddp": loop(ddp(forward_sync_buffers=False), MOMENTUM, make=normed),
        "fsdp2": loop(fsdp2(), MOMENTUM, make=normed),
    },
    "v3": {
        "ddp": loop(ddp(), zero, no_sync, make=lambda: Centred(3, 2)),
        "fsdp2": loop(fsdp2(), MOMENTUM, fsdp_sync, make=normed),
        "sequence": sequence_parallel(MOMENTUM),
    },
}


def write_golden():
    """Run this with the release that is to be pinned, and with its folder as the argument."""
    builds = GOLDEN[FOLDER.parent.name].items()
    on_ranks(2, *(functools.partial(train, name, build, 3, keep=1) for name, build in builds))


def golden():
    def job(version, name, build):
        warnings.filterwarnings("ignore", ".* was saved with ")  # another processor or release
        assert nw.checkpoints(FOLDER / version / name)[-1].step == 3
        resumed, unbroken = (train(f"{version}/{name}{end}", build, 6) for end in ("", "-new"))
        torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=1e-4, atol=1e-5)

    for version in GOLDEN:
        shutil.copytree(Path(__file__).parents[1] / "golden" / version / "ranks", FOLDER / version)
    on_ranks(2, *(functools.partial(job, v, *each) for v in GOLDEN for each in GOLDEN[v].items()))


nw.Checkpointer, torch.optim.SGD([torch.zeros(1)])  # imports, ahead of the forks
gc.freeze()  # or each rank would search, and so copy, the heap that it inherits
globals()[sys.argv[1]]()
gc.unfreeze()

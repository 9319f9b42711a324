"""Under torchrun: sharded tables against unsharded ones. Prints the name of each check passed."""

import copy
import itertools
import sys
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import netwright as nw
from netwright.embedding import SparseAdagrad, SparseAdam, _row_sums, shard

SHAPES = {"flag": (2, 5), "few": (4, 16), "user": (701, 16), "tags": (90, 83)}
OPTIMIZERS = SparseAdam, SparseAdagrad, partial(SparseAdagrad, rowwise=True)
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def make(mode="sum", sparse=True, shapes=SHAPES):
    torch.manual_seed(0)
    return nw.EmbeddingBagCollection(shapes, mode=mode, sparse=sparse, hashed=["user"])


def batch(seed, size, weighted=False, dtype=torch.float32):
    """Return arguments with raw ids, and with bags of one id, of several and of none."""
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(seed))
    lengths = draw(4, (size,))
    ids = {
        "flag": draw(2, (size, 1)),
        "few": draw(4, (size, 3)).int(),
        "user": draw(-40, 40, (size, 2)) * 2**50,
        "tags": draw(90, (int(lengths.sum()),)),
    }
    factors = {"tags": (draw(9, ids["tags"].shape) / 7).to(dtype).requires_grad_()}
    return ids, {"tags": lengths.cumsum(0) - lengths}, factors if weighted else {}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.to_dense()


def weights(model, *optimizers):
    states = [each for optimizer in optimizers for each in optimizer.state.values()]
    values = [torch.as_tensor(value) for state in states for value in state.values()]
    return [whole(tensor.detach()) for tensor in (*model.parameters(), *values)]


def outputs_and_gradients():
    """Rank 1 has an empty batch, and the others have unequal ones."""
    cases = [
        ("sum", True, True, torch.float32),
        ("sum", False, False, torch.float32),
        ("mean", True, False, torch.float32),
        ("max", False, False, torch.float32),
        ("sum", True, True, torch.float64),
    ]
    for (mode, sparse, weighted, dtype), padding in itertools.product(cases, (None, 1)):
        plain = make(mode, sparse).to(dtype)
        plain["few"].padding_idx = plain["tags"].padding_idx = padding
        plain["flag"].requires_grad_(padding is None)
        tables = shard(copy.deepcopy(plain))
        assert_equal(weights(tables), weights(plain))
        for rank in range(RANKS):
            size = 0 if rank == 1 else 20 + 7 * rank
            results = []
            for model in [plain, tables] if rank == RANK else [plain]:
                inputs = batch(rank, size, weighted, dtype)
                out = model(*inputs)
                out.sin().sum().backward()
                results.append((out, [factors.grad for factors in inputs[2].values()]))
            assert_equal(results[0], results[-1])
        for ours, theirs in zip(tables.parameters(), plain.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None)
            if theirs.grad is not None:
                assert ours.grad.to_local().is_sparse == sparse
                torch.testing.assert_close(whole(ours.grad), whole(theirs.grad) / RANKS)


def steps_without_accumulate():
    for kind, in_backward in [
        *itertools.product(OPTIMIZERS, (False, True)),
        (torch.optim.SGD, None),
    ]:
        plain, tables = make(), shard(make())
        options = {} if in_backward is None else {"in_backward": in_backward, "eps": 0.1}
        theirs, ours = (kind(model.parameters(), lr=0.1, **options) for model in (plain, tables))
        for step in range(3):
            outs = [plain(*batch(10 * step + rank, 9)) for rank in range(RANKS)]
            (torch.cat(outs).sin().sum() / RANKS).backward()
            for _ in range(passes := 1 + step // 2):
                (tables(*batch(10 * step + RANK, 9)).sin().sum() / passes).backward()
            for model, optimizer in (plain, theirs), (tables, ours):
                if step == 1:
                    nw.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(weights(tables, ours), weights(plain, theirs))


def a_scaler_skips_on_every_rank():
    tables, scaler = shard(make()), torch.amp.GradScaler("cpu")
    plain = make()
    optimizers = [SparseAdagrad(model.parameters(), eps=1) for model in (tables, plain)]
    ids = {name: torch.zeros(1, 1).long() for name in SHAPES}
    for factor in torch.inf, 1:
        scaler.scale(tables(ids)[:, 0].sum() * factor).backward()
        scaler.step(optimizers[0])
        scaler.update()
        optimizers[0].zero_grad()
    assert scaler.get_scale() == 2**15
    plain(ids)[:, 0].sum().backward()
    optimizers[1].step()
    torch.testing.assert_close(weights(tables, optimizers[0]), weights(plain, optimizers[1]))


def traffic():
    def calls(tables, ids):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            tables(ids).sum().backward()
        return [call.args[1] for call in spy.call_args_list]

    for count in 1, 9:
        shapes = {"user": (10_000, 4)} | {f"t{n}": (10_000, 3 + n) for n in range(count)}
        tables = shard(make(shapes=shapes))
        hot = torch.arange(10 * RANKS).repeat(50)[:, None]
        sent = calls(tables, dict.fromkeys(shapes, hot))
        assert len(sent) == 4
        assert len(sent[1]) == len(shapes) * 10 * RANKS
        assert tables["t0"].weight.grad.to_local().coalesce().indices().numel() == 10
        assert len(tables["t0"].weight.to_local()) <= 10_000 / RANKS + 1


def errors_reach_every_rank():
    tables = shard(make())
    for argument, change, cause in [
        (0, {"few": torch.full((4, 1), 4)}, "'few' got id 4"),
        (0, {"flag": torch.full((4, 1), -1)}, "'flag' got id -1"),
        (0, {"user": None}, "nothing for table 'user'"),
        (0, {"user": torch.ones(4, 1)}, "'user' got ids or offsets that are not integers"),
        (0, {"few": torch.ones(5, 1).long()}, "'few' got a batch of 5"),
        (1, {"tags": torch.tensor([1, 1, 1, 1])}, r"'tags' got offsets\[0\] = 1"),
        (1, {"tags": torch.tensor([0, 2, 1, 3])}, r"'tags' got offsets\[2\] = 1"),
    ]:
        inputs = batch(3, 4)
        if RANK == RANKS - 1:
            inputs[argument].update(change)
        with pytest.raises(nw.NetwrightError, match=f"Rank {RANKS - 1}: .*{cause}"):
            tables(*inputs)
    assert_equal(tables(*batch(3, 4)), make()(*batch(3, 4)))


def refusals():
    tables = make()
    early = SparseAdagrad(tables.parameters()), torch.optim.SGD(tables.parameters())
    shard(tables)(*batch(0, 4)).sum().backward()
    for optimizer in early:
        with pytest.raises(nw.NetwrightError, match="optimizer after shard"):
            optimizer.step()
    with pytest.raises(nw.NetwrightError, match="from nw.embedding"):
        torch.optim.SparseAdam(tables.parameters()).step()
    with pytest.raises(nw.NetwrightError, match="SGD with momentum.*sparse=False"):
        torch.optim.SGD(tables.parameters(), momentum=0.9).step()
    with pytest.raises(nw.NetwrightError, match="without shard"):
        torch.jit.trace(tables, ({name: torch.zeros(2, 1).long() for name in SHAPES},))
    tables["few"].weight.register_hook(lambda gradient: gradient / 2)
    (step,) = nw.DataLoader(range(RANKS), micro_batches=RANKS)
    for _ in nw.accumulate(tables, step):
        with pytest.raises(nw.NetwrightError, match="gradient hook"):
            tables(*batch(0, 4)).sum().backward()
    tables = make()
    tables["few"].max_norm = 1.0
    with pytest.raises(nw.NetwrightError, match="'few' cannot be sharded"):
        shard(tables)
    with pytest.raises(nw.NetwrightError, match="dtype"):
        shard(make().apply(lambda m: m.double() if getattr(m, "hashed", False) else m))
    if RANKS > 1:
        with pytest.raises(nw.NetwrightError, match="same tables on every rank"):
            shard(make(shapes={"user": (10 + RANK, 4)}))
        tables = shard(make(sparse=False))
        for _ in nw.accumulate(tables, step):
            tables(*batch(0, 4)).sum().backward()
        with pytest.raises(nw.NetwrightError, match="nw.clip_grad_norm_"):
            torch.nn.utils.clip_grad_norm_(tables.parameters(), 1.0)


class Model(nn.Module):
    def __init__(self, sparse=True):
        super().__init__()
        with torch.device("meta"):
            self.tables = make("sum", sparse)
        self.tables["few"].padding_idx = 2
        shard(self.tables)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(120, 7), nn.Tanh(), nn.Linear(7, 1))

    def forward(self, seed):
        twice = checkpoint(self.tables, *batch(seed, 6, True), use_reentrant=False)
        return self.head(twice * self.tables(*batch(seed + 1000, 6)))


def under_ddp(model):
    return DistributedDataParallel(model)


def head_under_ddp(model):
    model.head = DistributedDataParallel(model.head)
    return model


def under_fsdp(model):
    return fully_shard(model)


def accumulated(kind, sparse, wrap):
    """The second step is a short one, which leaves ranks idle."""
    model = Model(sparse)
    wrapped = wrap(model) if dist.is_initialized() else model
    optimizers = kind(model.tables.parameters(), lr=0.1), torch.optim.SGD(model.head.parameters())
    for step in nw.DataLoader(range(7), micro_batches=6, shuffle=True, seed=1).batches(3):
        for seed in nw.accumulate(wrapped, step):
            wrapped(int(seed)).square().sum().backward()
        nw.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return weights(model, optimizers[0])


RUNS = [
    (SparseAdam, True, lambda model: model),
    (SparseAdagrad, True, under_ddp),
    (partial(SparseAdagrad, rowwise=True, in_backward=True), True, under_fsdp),
    (partial(SparseAdagrad, rowwise=True), False, head_under_ddp),
]


def the_bits_of_one_process():
    for run, expected in zip(RUNS, ALONE, strict=True):
        assert_equal(accumulated(*run), expected)


def towers():
    """Two collections, of which one has tied tables and is left out of some steps."""
    tied = {"user": (30, 4), "a": (30, 4), "b": (30, 4), "c": (30, 4)}
    model = nn.ModuleList([make(), make(shapes=tied).bfloat16()])
    model[1]["a"].weight = model[1]["b"].weight = model[1]["c"].weight
    for tables in model:
        shard(tables)
    optimizer = SparseAdam(model.parameters(), lr=0.1)
    for number, step in enumerate(nw.DataLoader(range(13), micro_batches=6)):
        for seed in nw.accumulate(model, step):
            loss = model[0](*batch(int(seed), 9)).sin().sum()
            if number != 1:
                loss += model[1]({name: torch.randint(30, (9, 2)) for name in tied}).sin().sum()
            loss.backward()
        if number:  # the first step's gradients are added to
            optimizer.step()
            optimizer.zero_grad()
    return weights(model, optimizer)


def tied_tables_and_several_collections():
    assert_equal(towers(), TOWERS_ALONE)


def a_dense_part_without_accumulate():
    results = []
    for wrap in under_ddp, head_under_ddp, under_fsdp:
        model = Model()
        wrapped = wrap(model)
        optimizer = SparseAdagrad(model.parameters(), eps=1.0, in_backward=True)
        for step in range(2):
            wrapped(10 * step + RANK).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(weights(model))
    torch.testing.assert_close(results[1:], results[:1] * 2)


def other_devices_take_the_same_steps():
    """PyTorch's operators stand in for the kernels that copy and add rows, as they do on a GPU."""
    results = []
    exchange = mock.patch("netwright.embedding._exchange.gather_listed", return_value=False)
    sums = mock.patch.object(_row_sums, "_added", _row_sums._added_with_torch)
    for patches in [], [exchange, sums]:
        tables = shard(make())
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            out = tables(*batch(RANK, 9))
            out.sin().sum().backward()
        results.append([out, *(whole(weight.grad) for weight in tables.parameters())])
    assert_equal(*results)


def compiled():
    def loss(tables, inputs):
        return tables(*inputs).sin().sum()

    results = []
    for function in loss, torch.compile(loss, backend="eager"):
        tables = shard(make())
        function(tables, batch(RANK, 9)).backward()
        results.append([whole(weight.grad) for weight in tables.parameters()])
    assert_equal(*results)


torch.set_num_threads(1)
ALONE = [accumulated(*run) for run in RUNS]
TOWERS_ALONE = towers()
dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
for name in sys.argv[1:]:
    globals()[name]()
    if not RANK:
        print(name, flush=True)
dist.destroy_process_group()

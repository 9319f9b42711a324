"""A collection gives the bits of separate bags, and names the table that an error is about."""

import copy
import os
from functools import partial
from pathlib import Path

import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import netwright as nw
from netwright.embedding import SparseAdagrad, SparseAdam
from tests.embedding.reference import Separate, defined_sum
from tests.processes import finish

SHAPES = {"flag": (3, 5), "user": (70_000, 16), "tags": (900, 83), "site": (40, 1)}
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def make(mode="mean", sparse=False, shapes=SHAPES):
    return nw.EmbeddingBagCollection(shapes, mode=mode.replace("weighted", "sum"), sparse=sparse)


def batch(size=300, weighted=False):
    """Return arguments with bags of one id, of a fixed length and of many lengths."""
    lengths = torch.randint(40, (size,))
    ids = {
        "tags": (torch.rand(int(lengths.sum())) ** 4 * 900).int(),
        "user": torch.randint(70_000, (size, 1)),
        "flag": torch.randint(3, (4, size)).T,
        "site": torch.randint(40, (size, 2)),
    }
    factors = {name: torch.randn(ids[name].shape) for name in ("tags", "flag") if weighted}
    return ids, {"tags": lengths.cumsum(0) - lengths}, factors


def outcome(model, ids, offsets, factors):
    model.zero_grad()
    dtype = next(model.parameters()).dtype
    factors = {name: value.to(dtype).clone().requires_grad_() for name, value in factors.items()}
    out = model(ids, offsets, factors)
    out.backward(torch.arange(out.numel()).sin().view(out.shape).to(out.dtype))
    return out, [tensor.grad for tensor in (*model.parameters(), *factors.values())]


@pytest.mark.parametrize(
    ("mode", "sparse"),
    [("sum", True), ("weighted", False), ("weighted", True), ("mean", True), ("max", False)],
)
def test_every_strategy_and_thread_count(mode, sparse):
    tables, inputs = make(mode, sparse), batch(weighted=mode == "weighted")
    expected = outcome(Separate(tables), *inputs)
    for threads, strategy in (1, "auto"), (2, "direct"), (5, "sorted"):
        torch.set_num_threads(threads)
        for bag in tables.values():
            bag.strategy = strategy
        out, gradients = outcome(tables, *inputs)
        assert_equal((out, gradients), expected)
        assert all(bag.weight.grad.is_coalesced() for bag in tables.values() if sparse)
    inputs_of_node = {node.name() for node, _ in out.grad_fn.next_functions[: len(SHAPES)]}
    assert inputs_of_node == {"torch::autograd::AccumulateGrad"}
    with torch.no_grad():
        assert_equal(tables(*inputs), out)


@given(
    st.lists(
        st.tuples(st.integers(1, 5000), st.integers(1, 140), st.integers(0, 30)),
        min_size=1,
        max_size=5,
    ),
    st.integers(0, 40),
    st.sampled_from(["sum", "mean"]),
)
def test_any_shapes_give_pytorchs_output_and_the_defined_gradient(shapes, size, mode):
    tables = make(mode, True, {f"t{n}": shape[:2] for n, shape in enumerate(shapes)})
    ids = {
        f"t{n}": torch.randint(rows, (size, length)) for n, (rows, _, length) in enumerate(shapes)
    }
    upstream = torch.randn((out := tables(ids)).shape)
    out.backward(upstream)
    widths = [width for _, width, _ in shapes]
    for (name, bag), own, each in zip(
        tables.items(), out.split(widths, 1), upstream.split(widths, 1), strict=True
    ):
        flat, length = ids[name].view(-1), ids[name].shape[1]
        starts = torch.arange(size) * length
        torch.testing.assert_close(
            own, nn.functional.embedding_bag(flat, bag.weight, starts, mode=mode)
        )
        each = (each / length if mode == "mean" else each).repeat_interleave(length, 0)
        assert_equal(bag.weight.grad.to_dense(), defined_sum(each, flat, len(bag.weight)))


def test_a_plan_that_is_kept_fits_batches_that_grow_and_shrink():
    torch.set_num_threads(4)
    shapes = {f"t{n}": (3000, 8 + n) for n in range(6)}
    tables = make("sum", True, shapes)
    for size, count in (3, 2000), (3, 2040), (3, 2049), (3, 1100), (70, 1100), (3, 90), (3, 0):
        ids = {name: torch.randint(3000, (count + n,)) for n, name in enumerate(shapes)}
        starts = torch.arange(size) * (count // size)
        out, gradients = outcome(tables, ids, dict.fromkeys(shapes, starts), {})
        upstream = torch.arange(out.numel()).sin().view(out.shape)
        splits = (each.split([*range(8, 14)], 1) for each in (out, upstream))
        for flat, bag, gradient, own, each in zip(
            ids.values(), tables.values(), gradients, *splits, strict=True
        ):
            assert_equal(own, nn.functional.embedding_bag(flat, bag.weight, starts, mode="sum"))
            each = each.repeat_interleave(starts.diff(append=torch.tensor([len(flat)])), 0)
            assert_equal(gradient.to_dense(), defined_sum(each, flat, 3000))


@pytest.mark.parametrize("kind", [SparseAdam, SparseAdagrad, partial(SparseAdagrad, rowwise=True)])
@pytest.mark.parametrize("in_backward", [False, True])
def test_updates(kind, in_backward):
    tables, batches, results = make(sparse=True), [batch(size) for size in (300, 1, 0, 90)], []
    for model, threads in (Separate(tables), 1), (tables, 3):
        torch.set_num_threads(threads)
        first, *others = model.parameters()
        groups = [{"params": [first], "lr": 0.5}, {"params": others}]
        optimizer = kind(groups, in_backward=in_backward and model is tables)
        for inputs in batches:
            optimizer.zero_grad()
            model(*inputs).sin().sum().backward()
            optimizer.step()
        results.append((model.state_dict(), optimizer.state_dict()["state"]))
    assert_equal(*results)
    assert (first.grad is None) == in_backward
    assert optimizer.state[first]["step"] == len(batches)


def tie(tables):
    tables["site"].weight = tables["tags"].weight


CHANGES = {
    "bfloat16": lambda tables: tables.bfloat16(),
    "mixed dtypes": lambda tables: tables["site"].bfloat16(),
    "frozen": lambda tables: tables["user"].requires_grad_(False),
    "padding": lambda tables: setattr(tables["flag"], "padding_idx", 1),
    "max_norm": lambda tables: setattr(tables["tags"], "max_norm", 1.0),
    "by frequency": lambda tables: setattr(tables["flag"], "scale_grad_by_freq", True),
    "another mode": lambda tables: setattr(tables["tags"], "mode", "max"),
    "one sparse": lambda tables: setattr(tables["user"], "sparse", True),
    "hook": lambda tables: tables["flag"].register_forward_hook(lambda *args: 2 * args[2]),
    "parametrized": lambda tables: nn.utils.parametrizations.weight_norm(tables["flag"]),
    "replaced": lambda tables: tables.update({"flag": nn.EmbeddingBag(3, 7)}),
    "tied": tie,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_table_that_is_changed_after_a_call(change):
    tables, inputs = make(), batch(20)
    outcome(tables, *inputs)
    CHANGES[change](tables)
    separate = Separate(tables)
    assert_equal(outcome(tables, *inputs), outcome(separate, *inputs))


def test_its_state_and_its_draws_are_those_of_a_module_dict():
    torch.manual_seed(1)
    theirs = nn.ModuleDict({name: nn.EmbeddingBag(*shape) for name, shape in SHAPES.items()})
    torch.manual_seed(1)
    assert_equal(make().state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("argument", "change", "cause"),
    [
        (0, {"site": None}, "nothing for table 'site'"),
        (0, {"site": [[1]]}, "a list for table 'site'"),
        (0, {"sites": torch.ones(4, 1)}, "'sites', which is no table"),
        (1, {"tag": torch.zeros(4)}, "'tag', which is no table"),
        (0, {"site": torch.full((4, 1), 40)}, "'site' got id 40"),
        (0, {"user": torch.full((4, 1), -1)}, "'user' got id -1"),
        (0, {"site": torch.ones(5, 1).long()}, "'site' got a batch of 5"),
        (0, {"site": torch.ones(4).long()}, "'site' got ids of shape"),
        (0, {"site": torch.ones(4, 1)}, "'site' got ids or offsets that are not integers"),
        (1, {"tags": torch.tensor([0, 2, 1, 3])}, r"'tags' got offsets\[2\] = 1"),
        (2, {"site": torch.ones(4, 2)}, "'site' got per_sample_weights"),
    ],
)
def test_an_error_names_the_table(argument, change, cause):
    tables, inputs = make(), batch(4)
    tables(*inputs)
    inputs[argument].update(change)
    with pytest.raises(nw.NetwrightError, match=cause):
        tables(*inputs)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"shapes": {}}, "at least one"),
        ({"shapes": {"a": (0, 4)}}, "'a' has shape"),
        ({"shapes": {"a": 4}}, "'a' has shape"),
        ({"shapes": {"items": (4, 4)}}, "called 'items'"),
        ({"mode": "max", "sparse": True}, "sparse=False"),
    ],
)
def test_bad_tables_are_refused(arguments, cause):
    with pytest.raises(nw.NetwrightError, match=cause):
        make(**arguments)


def test_compiled_whole():
    tables, inputs = make("weighted"), batch(20, weighted=True)
    compiled = torch.compile(copy.deepcopy(tables), fullgraph=True, backend="aot_eager")
    assert_equal(outcome(compiled, *inputs), outcome(tables, *inputs))
    inputs[0]["site"][0] = 40
    with pytest.raises(nw.NetwrightError, match="'site' got id 40"):
        outcome(compiled, *inputs)


@pytest.mark.filterwarnings("error:Dynamo does not know")
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_compiled_sparse_training_step(in_backward):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(*inputs).square().sum().backward()
        optimizer.step()

    tables, inputs = make(sparse=True), batch(20)
    models = {tables: torch.compile(step, backend="eager"), Separate(tables): step}
    for model, run in models.items():
        optimizer = SparseAdagrad(model.parameters(), in_backward=in_backward)
        for _ in range(2):
            run(model, optimizer)
    assert_equal(*(model.state_dict() for model in models))


def test_two_ranks():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([".", os.getenv("PYTHONPATH", "")])}
    assert (
        finish(Path(__file__).with_name("ranks.py"), ranks=2, env=environment).count("equal") == 2
    )


def test_a_resumed_run_has_the_same_bits(tmp_path):
    def train(directory, steps):
        torch.manual_seed(0)
        tables = make(sparse=True)
        optimizer = SparseAdagrad(tables.parameters(), lr_decay=0.1, in_backward=True)
        with nw.Checkpointer(directory, {"tables": tables, "optimizer": optimizer}, every=1) as run:
            for _ in range(steps):
                outcome(tables, *batch(20))
                optimizer.step()
                run.step()
        return tables.state_dict()

    train(tmp_path / "broken", 1)
    assert_equal(train(tmp_path / "broken", 2), train(tmp_path / "whole", 3))


def test_export(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = make(sparse=True, shapes={"user": (50, 4), "tags": (9, 3)})

        def forward(self, user, tags, starts):
            return self.tables({"user": user, "tags": tags}, {"tags": starts})

    def sample(size):
        return (
            torch.randint(50, (size, 2)),
            torch.randint(9, (3 * size + 1,)),
            torch.arange(size) * 3,
        )

    model, inputs = Model(), sample(7)
    nw.export(model, tmp_path / "a.onnx", samples=[sample(4), sample(5)])
    feeds = dict(zip(("user", "tags", "starts"), (t.numpy() for t in inputs), strict=True))
    (out,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, feeds)
    torch.testing.assert_close(torch.from_numpy(out), model(*inputs))

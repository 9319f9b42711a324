"""A file is right at every size that it accepts, and a module with state is refused."""

import math
import warnings

import onnx
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from torch import nn

import netwright as nw
from netwright.errors import ExportError
from tests.exporter.test_from_torch import Function, run


@pytest.fixture
def path(tmp_path, no_costs):
    torch.manual_seed(0)
    return tmp_path / "model.onnx"


def dense_then(function):
    return nn.Sequential(nn.Linear(4, 4), Function(function))


def scripted(module):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return torch.jit.script(module)


def assert_right(path, model, *shapes):
    for shape in shapes:
        x = 50 * torch.randn(*shape, 4)
        torch.testing.assert_close(run(path, x)["output"], model(x), atol=1e-3, rtol=1e-4)


soak = pytest.mark.soak
# Each branch would pass a comparison on small values.
BRANCHES = [
    (lambda h: h.clamp(-9, 9) if h.shape[1] % 8 == 0 else h, [(2, 8), (1, 4096), (3, 9)]),
    (lambda h: h.clamp(-9, 9) if h.shape[0] > h.shape[1] else h, [(7, 6), (6, 6), (70, 1)]),
    (lambda h: h.clamp(-9, 9) if h.shape[1] > 50_000 else h, [(1, 50_000), (1, 50_001)]),
    (lambda h: nn.functional.adaptive_avg_pool2d(h, (3, None)), [(1, 1), (2, 6), (2, 47)]),
    (lambda h: h.squeeze(0).clamp(-9, 9).sum(0), [(1, 6), (3, 1)]),
    pytest.param(lambda h: h.clamp(-9, 9) if h.shape[0] == 1 else h, [(1, 2), (2, 1)], marks=soak),
    pytest.param(lambda h: -h[0] if h.shape[0] == 1 else h, [(1, 6), (2, 6)], marks=soak),
    pytest.param(lambda h: -h if h.numel() // 3 > 999 else h, [(30, 25), (30, 24)], marks=soak),
    pytest.param(
        lambda h: -h if h.shape[1] / h.shape[0] > 7.5 else h, [(2, 15), (2, 16)], marks=soak
    ),
    pytest.param(
        lambda h: -h if h.shape[:2] == (2, 3) else h, [(2, 3), (2, 4), (3, 3)], marks=soak
    ),
]


@pytest.mark.parametrize(("function", "shapes"), BRANCHES)
def test_a_branch_on_a_size_is_in_the_file(path, function, shapes):
    model = dense_then(function)
    nw.export(model, path, samples=[torch.randn(2, 3, 4), torch.randn(2, 5, 4)])
    assert_right(path, model, (2, 3), *shapes)
    assert "MatMul" in [node.op_type for node in onnx.load(path).graph.node], "it is shared"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x, parts):
        y = self.layer(x / x.norm(dim=2, keepdim=True))
        return x + (y * parts[0].cumsum(1) + parts[1] if x.shape[0] == 1 else y)


class EarlyBranches(nn.Module):
    """It branches before its layers and after each, and those branches read the first one's."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 32)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        x = x.flip(1) if x.shape[1] % 4 == 0 else x
        parts = x.sin().chunk(4, 2)
        x = self.first(x)
        for block in self.blocks:
            x = block(x, parts)
        return x


def test_layers_after_and_between_branches_are_shared_and_calibrated(path):
    model = EarlyBranches()
    samples = [torch.randn(2, length, 4) for length in (3, 5)]
    nw.export(model, path, samples=samples)
    assert_right(path, model, (2, 3), (3, 8), (1, 5), (1, 4))
    assert [node.op_type for node in onnx.load(path).graph.node].count("MatMul") == 3
    report = nw.export(path, path.with_stem("4"), samples=samples * 4, bits=4)
    assert "If" not in " ".join(report.notes)


def test_global_pooling_takes_any_image(path):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d((1, 1)))
    nw.export(model, path, samples=[torch.randn(2, 1, 5, 4), torch.randn(2, 1, 6, 4)])
    assert_right(path, model, (1, 1, 31))


def test_a_test_that_changes_nothing_leaves_no_trace(path):
    model = dense_then(lambda h: h.clone() if h.shape[0] > 1 else h.contiguous())
    nw.export(model, path, samples=[torch.randn(3, 4)])
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Gemm"]


def test_a_path_that_cannot_be_traced_makes_the_file_fail_even_when_quantised(path):
    model = nn.Sequential(
        nn.Linear(4, 512), Function(lambda h: h / max(h.max().item(), 1) if h.shape[0] == 1 else h)
    )
    with pytest.warns(UserWarning, match=r"(?s)fails at sizes such as input.shape\[0\] = 1.*item"):
        nw.export(model, path, samples=[torch.randn(3, 4)], bits=8)
    assert run(path, torch.randn(2, 4))["output"].shape == (2, 512)
    with pytest.raises(Fail, match=r"Unsupported input sizes.*input.shape\[0\]"):
        run(path, torch.randn(1, 4))


def test_a_tie_between_inputs_is_kept_unless_a_sample_breaks_it(path):
    class Shift(nn.Module):
        def forward(self, x, y):
            return (x + y).reshape(y.shape[0], -1)

    nw.export(Shift(), path, samples=[(torch.ones(2, 4), torch.ones(2, 4))])
    unseen = torch.randn(3, 4), torch.randn(1, 4)
    with pytest.raises(Fail):
        run(path, *unseen)
    nw.export(Shift(), path, samples=[(torch.ones(2, 4), torch.ones(rows, 4)) for rows in (2, 1)])
    torch.testing.assert_close(run(path, *unseen)["output"], Shift()(*unseen))


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (lambda h: h.clamp(max=9) if int(h.shape[0]) == 1 else h, 2),
        (lambda h: h / float(h.shape[0]), 3),
    ],
)
def test_a_size_that_became_a_number_is_refused(path, function, rows):
    with pytest.raises(ExportError, match=f"only works when axis 0 of 'x' has size {rows}"):
        nw.export(Function(function), path, samples=[torch.ones(rows, 4)])


def test_a_size_that_became_a_number_bounds_an_input_that_is_not_read(path):
    class Repeats(nn.Module):
        def forward(self, x, counted):
            return x * int(counted.shape[0])

    nw.export(Repeats(), path, samples=[(torch.ones(2), torch.ones(3))])
    with pytest.raises((Fail, InvalidArgument)):
        run(path, torch.ones(2), torch.ones(5))


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout())

    def forward(self, x, gain: float = 30.0):
        first, second = self.layers(x).view(x.size(0), -1, 2).chunk(2, -1)
        return torch.cat([second, first], -1).reshape(x.shape) * gain


def test_a_scripted_layer_changes_nothing_for_the_rest(path):
    def head(h):
        return nn.functional.logsigmoid(9 * h) if h.shape[0] % 8 == 0 else h

    model = nn.Sequential(scripted(Halves()), Function(head)).eval()
    nw.export(model, path, samples=[torch.randn(3, 4)])
    assert_right(path, model, (8,), (5,))


class Steps(nn.Module):
    def forward(self, x):
        for step in range(x.size(0)):
            x = x + step
        return x


def test_python_code_beside_a_script_that_loops_may_not_branch(path):
    model = nn.Sequential(scripted(Steps()), nn.ReLU())
    nw.export(model, path, samples=[torch.randn(3, 4)])
    assert_right(path, model, (7,))
    for function in lambda h: -h if h.max() > 99 else h, lambda h: -h if len(h) > 99 else h:
        model[1] = Function(function)
        with pytest.raises(ExportError):
            nw.export(model, path, samples=[torch.randn(3, 4)])


class Stateful(nn.Module):
    """Its state hardly shows in its outputs."""

    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("buffer", torch.zeros(4))
        self.plain, self.history = torch.zeros(4), [torch.zeros(4)]

    def forward(self, x):
        y = x + 1e-9 * (self.buffer + self.plain + self.history[-1])
        self.update(self, x.sum(0))
        return y


@pytest.mark.parametrize(
    ("update", "name"),
    [
        (lambda self, x: self.buffer.add_(x), "buffer"),
        (lambda self, x: setattr(self, "plain", x), "plain"),
        pytest.param(lambda self, x: setattr(self, "buffer", x), "buffer", marks=soak),
        pytest.param(lambda self, x: self.history.__setitem__(0, x), "history", marks=soak),
    ],
)
def test_state_is_refused_and_left_as_it_was(path, update, name):
    model = Stateful(update)
    with pytest.raises(ExportError, match=f"keeps state.*'{name}'.*as an argument"):
        nw.export(model, path, samples=[torch.ones(3, 4)])
    assert not torch.cat([model.buffer, model.plain, *model.history]).any()


CALLS = 0


class Schedule:
    step = 0


class Counting(nn.Module):
    calls = 0

    def __init__(self, count):
        super().__init__()
        self.count = count
        self.step, self.counts, self.schedule = 0, {"step": 0}, Schedule()

    def forward(self, x):
        return x * self.count(self)


def late_branch(self):
    self.step += 1
    return 2 if self.step > 1000 else 1


def slow_decay(self):
    self.counts["step"] += 1
    return math.exp(-self.counts["step"] / 1e9)


def in_a_helper(self):
    self.schedule.step += 1
    return [1, 1.0001][self.schedule.step // 1000]


def in_the_class(self):
    Counting.calls += 1
    return 1 + (Counting.calls > 1000)


def in_the_file(self):
    global CALLS
    CALLS += 1
    return 1 + CALLS * 1e-9


@pytest.mark.parametrize(
    ("count", "name"),
    [
        (late_branch, "step"),
        (slow_decay, "counts.step"),
        (in_a_helper, "schedule.step"),
        (in_the_class, "Counting.calls"),
        (in_the_file, ".*CALLS"),
    ],
)
def test_a_counter_that_is_read_is_refused_and_left_as_it_was(path, count, name):
    model = Counting(count)
    with pytest.raises(ExportError, match=f"keeps state.*changes '{name}'"):
        nw.export(model, path, samples=[torch.ones(3, 4)])
    assert (model.step, model.counts, model.schedule.step) == (0, {"step": 0}, 0)


def test_state_that_the_first_call_sets_is_refused(path):
    class Centred(nn.Module):
        centre = None

        def forward(self, x):
            self.centre = x.mean() if self.centre is None else self.centre
            return x - self.centre

    with pytest.raises(ExportError, match="depend on earlier calls"):
        nw.export(Centred(), path, samples=[torch.ones(3, 4)])


def test_what_is_written_and_never_read_is_no_state(path):
    class Logged(nn.Linear):
        def forward(self, x):
            self.calls += 1
            self.rows = self.rows + x.shape[0]
            self.scratch.copy_(x[0])
            self.last = super().forward(x)
            return self.last + self.scratch

    model = Logged(4, 4)
    model.calls, model.scratch = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.zeros(4))
    model.rows = 0
    nw.export(model, path, samples=[torch.randn(3, 4)])
    assert model.calls == model.rows == 0
    assert_right(path, model, (5,))

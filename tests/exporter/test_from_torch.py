"""Modules exported by `nw.export`, run on plain ONNX Runtime and compared with PyTorch."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import netwright as nw
from netwright.errors import ArgumentError, ExportError


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def path(tmp_path, no_costs):
    torch.manual_seed(0)
    return tmp_path / "model.onnx"


def run(path, *tensors):
    session = onnxruntime.InferenceSession(path)
    feeds = {i.name: t.numpy() for i, t in zip(session.get_inputs(), tensors, strict=True)}
    outputs = zip(session.get_outputs(), session.run(None, feeds), strict=True)
    return {output.name: torch.from_numpy(array) for output, array in outputs}


def input_shapes(path):
    return {i.name: i.shape for i in onnxruntime.InferenceSession(path).get_inputs()}


def test_a_batch_of_one_gives_a_dynamic_file_and_the_module_is_left_as_it_was(path):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(6, 3))
    model(torch.randn(9, 2, 8))
    model[2].eval()
    sample = torch.randn(1, 2, 8)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    nw.export(model, path, samples=[sample])

    assert [layer.training for layer in model.modules()] == [True, True, True, False, True]
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert input_shapes(path) == {"input": ["batch", 2, 8]}
    assert "3.weight" in {weight.name for weight in onnx.load(path).graph.initializer}
    x = torch.randn(7, 2, 8)
    torch.testing.assert_close(run(path, x)["output"], model.eval()(x))


def test_the_bytes_repeat_and_name_no_source_file(path):
    model, samples = nn.Sequential(nn.Linear(4, 4), Function(torch.tanh)), [torch.ones(3, 4)]
    nw.export(model, path, samples=samples)
    first = path.read_bytes()
    nw.export(torch.compile(copy.deepcopy(model)), path, samples=samples)
    assert path.read_bytes() == first
    assert b".py" not in first


def test_nested_outputs_are_named_by_their_place(path):
    @dataclass
    class Result:
        pair: tuple
        named: dict
        absent: None = None

    point = namedtuple("Point", "re im")
    model = Function(lambda x: Result((x + 1, x.argmax(1)), {"z": point(x, x * 2)}))
    nw.export(model, path, samples=[{"x": np.ones((3, 2), np.float32)}])
    x = torch.randn(5, 2)
    expected = {"pair_0": x + 1, "pair_1": x.argmax(1), "named_z_re": x, "named_z_im": x * 2}
    torch.testing.assert_close(run(path, x), expected)


@pytest.mark.soak
def test_a_transformers_model_keeps_one_tied_weight_and_axes_that_vary(path):
    from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=2000, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    model = GPT2LMHeadModel(config)

    def batch(*shape):
        ids = torch.randint(2000, shape)
        return BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids)})

    report = nw.export(model, path, samples=[batch(2, 16), batch(2, 7)])

    assert report.size < 1.5 * 4 * sum(parameter.numel() for parameter in model.parameters())
    for unseen in batch(3, 11), batch(1, 1):
        logits = model.eval()(**unseen).logits
        torch.testing.assert_close(run(path, *unseen.values()), {"logits": logits})


@pytest.mark.soak
def test_a_collator_s_batches_go_through_a_bfloat16_model_under_peft(path):
    import peft
    from transformers import Qwen2Config, Qwen2ForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 40}
    config = Qwen2Config(**sizes, num_attention_heads=2, num_key_value_heads=1)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    model = peft.get_peft_model(Qwen2ForCausalLM(config), lora).bfloat16()

    def batch(*pads):
        ids = torch.randint(40, (len(pads), max(pads) + 3))
        mask = (torch.arange(ids.shape[1]) >= torch.tensor(pads)[:, None]).long()
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}

    with pytest.warns(UserWarning, match=r"needs \['labels'\].*take them out"):
        nw.export(model, path, samples=[batch(0, 2), batch(3, 0)])

    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    unseen = batch(5, 0, 1)
    expected = model.float().eval()(**unseen)
    torch.testing.assert_close(run(path, *unseen.values())["logits"], expected.logits)


@pytest.mark.soak
def test_a_padded_causal_encoder_is_right_at_every_position(path):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
            self.both_ways, self.causal = nn.TransformerEncoder(layer, 1), layer

        def forward(self, x, padding):
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            right = self.both_ways(x, src_key_padding_mask=padding.flip(1))
            return right, self.causal(x, future, padding)

    def batch(*pads):
        length = max(pads) + 2
        return torch.randn(len(pads), length, 8), torch.arange(length) < torch.tensor(pads)[:, None]

    model = Encoder().eval()
    nw.export(model, path, samples=[batch(0, 2), batch(3, 0)])
    assert torch.backends.mha.get_fastpath_enabled()
    unseen = batch(1, 0, 4)
    torch.testing.assert_close(tuple(run(path, *unseen).values()), model(*unseen))


@pytest.mark.soak
def test_packed_sequences_ignore_their_padding(path):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True)
            self.gru, self.rnn = nn.GRU(8, 4), nn.RNN(4, 2, nonlinearity="relu", bias=False)

        def forward(self, x, lengths):
            packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
            packed, (hidden, cell) = self.lstm(packed)
            whole, _ = pad_packed_sequence(packed, True, -1.0, total_length=x.shape[1])
            packed, last = self.rnn(self.gru(packed, cell[:1])[0])
            return (
                whole,
                hidden,
                last,
                self.rnn(whole[..., :4].transpose(0, 1))[0],
                *pad_packed_sequence(packed),
            )

    def batch(length, *lengths):
        return torch.randn(len(lengths), length, 3), torch.tensor(lengths)

    model = Tagger()
    nw.export(model, path, samples=[batch(5, 2, 5, 3), batch(4, 4, 1)])
    for unseen in batch(9, 1, 7, 3, 7), batch(1, 1):
        torch.testing.assert_close(tuple(run(path, *unseen).values()), model(*unseen))


@pytest.mark.soak
def test_a_streaming_decoder_from_one_sample_of_batch_one(path):
    """Its states have the batch second, its code calls len(), and its decoder looks at its mask."""

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 4, batch_first=True)
            self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 1, 4), 1)

        def forward(self, x, state):
            y, last = self.gru(x, state)
            future = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
            return self.decoder(y.transpose(0, 1), last, future).view(-1, len(x), 2, 2), last

    model, state = Decoder().eval(), torch.randn(1, 1, 4)
    nw.export(model, path, samples=[(torch.randn(1, length, 4), state) for length in (3, 5)])
    assert input_shapes(path)["state"] == [1, "batch", 4]
    assert "len" not in globals()
    unseen = torch.randn(3, 7, 4), torch.randn(1, 3, 4)
    torch.testing.assert_close(tuple(run(path, *unseen).values()), model(*unseen))


@pytest.mark.soak
def test_another_path_at_size_one_is_in_the_file_with_the_same_weights(path):
    class Streaming(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y.relu() if x.shape[1] == 1 else y.cumsum(1)

    model = Streaming(64, 64)
    report = nw.export(model, path, samples=[torch.randn(2, 5, 64), torch.randn(3, 4, 64)])
    assert report.size < 1.2 * model.weight.nbytes
    for x in torch.randn(4, 1, 64), torch.randn(1, 6, 64), torch.randn(1, 1, 64):
        torch.testing.assert_close(run(path, x)["output"], model(x))
    assert nw.export(path, path.with_stem("8"), samples=[x], bits=8).size < report.size / 2


def test_a_table_that_would_grow_grows_in_the_file_and_bfloat16_code_is_followed(path):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.empty(0)

        def forward(self, x):
            if x.shape[1] > self.table.shape[0]:
                self.table = torch.arange(x.shape[1]).float()
            return x.bfloat16() * self.table[torch.arange(x.shape[1])].bfloat16()

    model = Positions()
    nw.export(model, path, samples=[torch.randn(2, 4), torch.randn(2, 9)])
    assert len(model.table) == 0
    for x in torch.randn(3, 9), torch.randn(1, 50):
        assert torch.equal(run(path, x)["output"], Positions()(x).float())


def test_every_sample_is_compared(path):
    model = Function(lambda x: x if torch.compiler.is_exporting() else x.clamp(max=5))
    with pytest.raises(ExportError, match=r"wrong on x \[19, 4\]"):
        nw.export(model, path, samples=[torch.ones(3, 4), torch.full((19, 4), 9.0)])


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(4, 3), nn.Dropout())

    def forward(self, x, scale: float = 2.0):
        y = self.layer(x)
        return y * scale if x.sum() > 0 else -y


@pytest.mark.filterwarnings("ignore:`torch.jit.:DeprecationWarning")
def test_torchscript_keeps_its_branches(path):
    model = torch.jit.script(Gate())
    nw.export(model, path, samples=[{"x": torch.ones(2, 4)}])
    assert model.training
    for x in torch.rand(5, 4), -torch.rand(1, 4):
        torch.testing.assert_close(run(path, x)["output"], model.eval()(x))


def test_the_module_is_compared_without_reduced_precision(path):
    seen = []

    def spy(x):
        if not torch.compiler.is_exporting():
            seen.append((torch.backends.cuda.matmul.fp32_precision, conv.fp32_precision))
        return x @ x.new_ones(4, 2) / 3

    conv = torch.backends.cudnn.conv
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cpu"):
            nw.export(Function(spy), path, samples=[torch.randn(3, 4)])
        assert (torch.get_float32_matmul_precision(), conv.fp32_precision) == ("high", "tf32")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(seen) == {("ieee", "ieee")}


class Bags(nn.Module):
    def __init__(self, plain, layer):
        super().__init__()
        modes = ("sum", "mean", "max")
        self.plain = nn.ModuleList(plain(20, 3, mode=mode) for mode in modes)
        self.padded = nn.ModuleList(layer(20, 3, mode=mode, padding_idx=-19) for mode in modes)
        self.closed = layer(20, 3, mode="sum", include_last_offset=True, max_norm=1.0)

    def forward(self, grid, ids, offsets, weights):
        layers = [*self.plain, *self.padded]
        return [
            *(layer(grid) for layer in layers),
            *(layer(ids, offsets) for layer in layers),
            self.closed(ids, torch.cat([offsets, offsets.new_full((1,), ids.shape[0])]), weights),
        ]


@pytest.mark.parametrize("owners", [(nn, nw), pytest.param((nw, nn), marks=pytest.mark.soak)])
def test_bags_need_no_loop(path, owners):
    def batch(sizes):
        ids, grid = torch.randint(4, (sum(sizes),)), torch.randint(4, (len(sizes), 2))
        grid[0] = 1  # nothing but padding
        return grid, ids, torch.tensor([0, *sizes[:-1]]).cumsum(0), torch.rand(len(ids))

    model = Bags(*(owner.EmbeddingBag for owner in owners))
    table = model.closed.weight.clone()
    nw.export(model, path, samples=[batch([2, 3, 4])])

    assert torch.equal(model.closed.weight, table)
    assert "Loop" not in {node.op_type for node in onnx.load(path).graph.node}
    extreme = batch([3, 4, 2])
    extreme[3][0] = 1e30  # the weight of one id, which later bags must not feel
    for unseen in *map(batch, [[0, 5, 0, 0, 1, 9, 0], [1], [0], [7, 8, 33, 16, 1]]), extreme:
        torch.testing.assert_close(list(run(path, *unseen).values()), model(*unseen))


def test_names_axes_and_opset_can_be_chosen(path):
    nw.export(
        nn.Linear(4, 2),
        path,
        samples=[{"tokens": torch.ones(3, 5, 4)}],
        input_names=["tokens"],
        output_names=["scores"],
        dynamic_shapes={"tokens": {1: "time"}},
        opset=21,
    )
    assert input_shapes(path) == {"tokens": [3, "time", 4]}
    assert run(path, torch.ones(3, 9, 4))["scores"].shape == (3, 9, 2)
    assert nw.Net.load(path).opset == 21


def test_a_random_module_is_not_taken_for_a_wrong_one(path):
    nw.export(Function(lambda x: x + torch.randn_like(x)), path, samples=[torch.zeros(2, 500)])
    assert 0.9 < run(path, torch.zeros(4, 500))["output"].std() < 1.1


def test_a_fixed_batch_size_is_refused_until_it_is_asked_for(path):
    model, samples = Function(lambda x: x + torch.ones(3, 4)), [torch.ones(3, 4)]
    with pytest.raises(ExportError, match=r"axis 0 of 'x' has size 3.*dynamic_shapes=\{\}"):
        nw.export(model, path, samples=samples)
    nw.export(model, path, samples=samples, dynamic_shapes={})
    assert input_shapes(path) == {"x": [3, 4]}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: x * 2 if x.sum() > 0 else x,
            r"(?s)cannot trace Function.*x\.sum\(\) > 0.*values",
        ),
        (lambda x: x.view(int(x.shape[0]), 2, -1), r"has size 3.*calls int\(\)"),
        (lambda x: {"label": "cat"}, "returns label as a str"),
        (lambda x: x @ x, r"fails on samples\[0\]: RuntimeError"),
    ],
    ids=["values", "int", "text", "bad-sample"],
)
def test_what_a_graph_cannot_follow_is_refused(path, function, message):
    with pytest.raises(ExportError, match=message):
        nw.export(Function(function), path, samples=[torch.ones(3, 4)])
    assert not path.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": None}, "samples="),
        ({"samples": [[torch.ones(2, 4), torch.ones(2)]]}, r"Linear.forward\(input\).*no labels"),
        ({"samples": [torch.ones(2, 4), {"x": torch.ones(2, 4)}]}, r"samples\[1\] does not fit"),
        ({"input_names": ["a", "b"]}, r"has 1: \['input'\]"),
        ({"dynamic_shapes": {"x": {0: "n"}}}, r"the inputs are \['input'\]"),
        ({"samples": [(pack_padded_sequence(torch.ones(2, 2, 4), [2, 1]),)]}, "inside forward"),
        ({"opset": 11}, "opsets 18 to"),
    ],
)
def test_wrong_arguments_are_explained(path, options, message):
    with pytest.raises(ArgumentError, match=message):
        nw.export(nn.Linear(4, 2), path, **{"samples": [torch.ones(2, 4)], **options})

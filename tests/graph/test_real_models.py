"""The edits on narrow Transformers models that PyTorch exported at batch 1, against PyTorch."""

import numpy as np
import onnx
import pytest
import torch
import transformers

import netwright as nw
from tests.graph.layers import exporting
from tests.graph.models import net, outputs

LAYER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
FRONT = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}


def example(kind):
    torch.manual_seed(0)
    if kind == "ResNet":
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
        return transformers.ResNetForImageClassification(config), {
            "pixel_values": torch.randn(3, 3, 16, 16)
        }
    if kind == "BERT":
        model = transformers.BertForTokenClassification(
            transformers.BertConfig(vocab_size=50, **LAYER)
        )
        mask = (torch.arange(6) < torch.tensor([[6], [2], [4]])).long()
        return model, {"input_ids": torch.randint(50, (3, 6)), "attention_mask": mask}
    config = transformers.Wav2Vec2Config(**LAYER, **FRONT, num_conv_pos_embeddings=4)
    return transformers.Wav2Vec2ForCTC(config), {"input_values": torch.randn(3, 200)}


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.soak)])
@pytest.mark.parametrize("kind", ["ResNet", "BERT", "wav2vec"])
def test_every_edit_in_a_row(kind, dynamo, tmp_path):
    model, batch = example(kind)
    first = tuple(tensor[:1] for tensor in batch.values())
    with exporting():
        names = {"input_names": list(batch), "output_names": ["logits"]}
        torch.onnx.export(model.eval(), first, tmp_path / "model.onnx", dynamo=dynamo, **names)
    edited = nw.Net.load(tmp_path / "model.onnx")
    edited.metadata["kind"] = kind
    for name, tensor in batch.items():
        edited.set_shape(name, ["N", *tensor.shape[1:]])
    edited.to_opset(14)
    node = next(node for node in reversed(edited.ir.graph) if node.op_type == "Add")  # of floats
    edited.replace(node, lambda op, a, b: op.Sum(b, a))
    axes = ",".join(map(str, edited.ir.graph.outputs[0].shape))
    head = net(
        f"g (float[{axes}] x) => (float[{axes}] logits) {{ logits = LogSoftmax(x) }}",
        opset=21,
        ir_version=10,
    )
    whole = nw.Net.join(edited, head, connect={"x": "logits"})
    whole.save(tmp_path / "whole.onnx")
    onnx.checker.check_model(tmp_path / "whole.onnx", full_check=True)

    result = nw.Net.load(tmp_path / "whole.onnx")
    expected = model(**batch).logits.log_softmax(-1).detach()
    np.testing.assert_allclose(outputs(result, **batch)["logits"], expected, atol=2e-6)
    assert (result.opset, result.metadata["kind"]) == (21, kind)

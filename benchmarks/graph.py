"""Graph surgery beside onnx-graphsurgeon and onnx.utils.extract_model."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from huggingface_hub import hf_hub_download
from onnx import helper

import netwright as nw
from benchmarks.harness import interleave, peak_memory, publish

PACKAGES = ["onnx", "onnx-ir", "onnx-graphsurgeon"]
TOOLS = ["netwright", "graphsurgeon"]
EDITS, LAYERS, WIDTH = 10_000, 10, 5600


def model(nodes, first, last, width, weights=()):
    ends = ([helper.make_tensor_value_info(name, 1, ["N", width])] for name in (first, last))
    graph = helper.make_graph(nodes, "g", *ends, weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])


def reroutes(size):
    nodes = [helper.make_node("Neg", [f"t{n}"], [f"t{n + 1}"], f"n{n}") for n in range(size)]
    chain = model(nodes, "t0", f"t{size}", 4)
    names, loaded = [f"t{n}" for n in range(0, size, size // EDITS)], {}

    def load():
        """Load the chain for whichever rival runs next."""
        was_ours = "net" in loaded
        loaded.clear()
        if was_ours:
            graph = gs.import_onnx(chain)
            loaded.update(graph=graph, tensors=graph.tensors())
        else:
            loaded.update(net=nw.Net(chain))

    def ours():
        for name in names:
            loaded["net"].reroute(name, lambda op, x: op.Relu(x))

    def theirs():
        for name in names:
            old = loaded["tensors"][name]
            new = gs.Variable(f"{name}_relu", old.dtype, old.shape)
            for consumer in list(old.outputs):
                consumer.inputs[consumer.inputs.index(old)] = new
            loaded["graph"].nodes.append(gs.Node("Relu", inputs=[old], outputs=[new]))
        loaded["graph"].toposort()

    seconds = interleave({"ours": ours, "theirs": theirs}, rounds=3, warmup=0, before=load)
    return row(f"{EDITS:,} reroutes, {size:,} nodes", seconds)


def row(task, seconds):
    ours, theirs = seconds["ours"], seconds["theirs"]
    return {"task": task, "netwright, s": ours, "peer, s": theirs, "speed ×": theirs / ours}


def cut(folder):
    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    net = nw.Net.load(source)
    end = (
        next(n for n in net.ir.graph if "layer.3/output/LayerNorm/Add_1" in n.name).outputs[0].name
    )
    inputs, target = net.inputs, str(folder / "cut.onnx")
    rivals = {
        "ours": lambda: nw.Net.load(source).cut(inputs, [end]).save(target),
        "theirs": lambda: onnx.utils.extract_model(source, target, inputs, [end], False),
    }
    return row("cut MiniLM after layer 4, file to file", interleave(rivals))


def write_large(folder):
    weights, rng = [], np.random.default_rng(0)
    with (folder / "weights.bin").open("wb") as file:
        for layer in range(LAYERS):
            weight = onnx.TensorProto(
                name=f"w{layer}", dims=[WIDTH, WIDTH], data_type=1, raw_data=b""
            )
            onnx.external_data_helper.set_external_data(
                weight, "weights.bin", file.tell(), 4 * WIDTH**2
            )
            weight.ClearField("raw_data")
            weights.append(weight)
            ((rng.random((WIDTH, WIDTH), np.float32) - 0.5) / 26).tofile(file)
    nodes = [helper.make_node("MatMul", [f"t{n}", f"w{n}"], [f"t{n + 1}"]) for n in range(LAYERS)]
    proto = model(nodes, "t0", f"t{LAYERS}", WIDTH, weights)
    (folder / "large.onnx").write_bytes(proto.SerializeToString())


def edit_large(tool, folder):
    source, target = folder / "large.onnx", folder / "edited" / "edited.onnx"
    target.parent.mkdir()
    if tool == "netwright":
        net = nw.Net.load(source)
        net.reroute("t5", lambda op, x: op.Relu(x))
        net.cut(["t1"]).save(target)
    else:
        graph = gs.import_onnx(onnx.load(source, load_external_data=False))
        old, new = graph.tensors()["t5"], gs.Variable("t5_relu", np.float32)
        old.outputs[0].inputs[0] = new
        graph.nodes.append(gs.Node("Relu", inputs=[old], outputs=[new]))
        graph.inputs = [graph.tensors()["t1"].to_variable(np.float32, ["N", WIDTH])]
        result = gs.export_onnx(graph.cleanup().toposort())
        onnx.save(result, target)
        shutil.copy(folder / "weights.bin", target.parent)
    print(peak_memory())


def large(folder):
    write_large(folder)
    source, x = nw.Net.load(folder / "large.onnx"), np.ones((1, WIDTH), np.float32)
    expected, rows = x, []
    for layer in range(1, LAYERS):
        expected = (expected.clip(0) if layer == 5 else expected) @ source.weight(f"w{layer}")
    for tool in TOOLS:
        peak = int(
            subprocess.check_output([sys.executable, "-m", "benchmarks.graph", tool, folder])
        )
        (actual,) = nw.Net.load(folder / "edited" / "edited.onnx").run({"t1": x}).values()
        np.testing.assert_allclose(actual, expected, atol=1e-3)
        written = sum(file.stat().st_size for file in (folder / "edited").iterdir())
        rows.append({"tool": tool, "peak memory, MB": peak / 1e6, "written, MB": written / 1e6})
        shutil.rmtree(folder / "edited")
    return rows


def publish_memory(folder):
    publish(
        "graph-2-memory",
        title="Editing a 1.25 GB model",
        method="""Load a model with external data, insert a Relu, cut off the first layer and save
        to another folder, each in a new process. onnx-graphsurgeon loads with
        `load_external_data=False` and copies the data file, which still holds the layer that was
        cut off. netwright's figure includes importing onnx-ir and ONNX Runtime.""",
        rows=large(folder),
        packages=PACKAGES,
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        publish(
            "graph-1-speed",
            title="Edits and cuts",
            method="""Each reroute puts a Relu into a chain. netwright's time includes its checks
            and one shape inference of the whole net; onnx-graphsurgeon inserts unchecked and
            sorts once. The cut's peer is `onnx.utils.extract_model` with its check off, because its
            result fails that check.""",
            rows=[reroutes(10_000), reroutes(100_000), cut(Path(folder))],
            packages=PACKAGES,
        )
        publish_memory(Path(folder))


if __name__ == "__main__":
    edit_large(sys.argv[1], Path(sys.argv[2])) if sys.argv[1:] else main()

"""The operator tests that ship in the onnx package, as far as ONNX Runtime runs them.

The test suite checks a sample. `python -m tests.operator_cases` checks them all.
"""

import contextlib
import functools
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import netwright as nw
from netwright.errors import GraphError

RANDOM = ("bernoulli", "training_dropout", "random")
# ONNX Runtime gives these another shape than the model declares, which `Net.run` would refuse.
MISSHAPEN = "averagepool_1d_dilations_same"
TOTALS = Counter()


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        found = [case for case in collect_testcases(None) if MISSHAPEN not in case.name]
    return sorted(found, key=lambda case: case.name)


def run(proto, feeds):
    """Run without netwright."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, enable_fallback=0)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def variants(case):
    """Yield a case as it is and with its tensors as weights, each with feeds and outputs."""
    feeds = {}
    for info, item in zip(case.model.graph.input, case.data_sets[0][0], strict=False):
        item = onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item
        feeds[info.name] = np.asarray(item) if isinstance(item, np.generic) else item
    weighted = onnx.ModelProto()
    weighted.CopyFrom(case.model)
    tensors = {i.name for i in weighted.graph.input if i.type.HasField("tensor_type")} & {*feeds}
    for name in sorted(tensors):
        array = np.asarray(feeds[name])
        dtype = next(i.type.tensor_type.elem_type for i in weighted.graph.input if i.name == name)
        if array.dtype.kind in "iub":  # as varints, which a lossless export must recode
            tensor = onnx.helper.make_tensor(name, dtype, array.shape, array.ravel().tolist())
        else:
            tensor = onnx.numpy_helper.from_array(array, name)
        weighted.graph.initializer.append(tensor)
    if weighted.ir_version >= 4:
        remaining = [info for info in weighted.graph.input if info.name not in tensors]
        del weighted.graph.input[:]
        weighted.graph.input.extend(remaining)
    rest = {name: item for name, item in feeds.items() if name not in tensors}
    for proto, fed in (case.model, feeds), (weighted, rest):
        try:
            yield proto, fed, run(proto, fed)
        except Exception:  # ONNX Runtime lacks the operator, the type or the opset
            continue


def assert_equal(expected, actual, *, values=True):
    assert list(actual) == list(expected)
    for name, want in expected.items():
        pairs = zip(want, actual[name], strict=True) if isinstance(want, list) else None
        for a, b in pairs or [(want, actual[name])]:
            if np.asarray(b).dtype.name.startswith("float8"):  # ONNX Runtime gives the bytes
                b = b.view(a.dtype)
            assert (np.shape(a), np.asarray(a).dtype) == (np.shape(b), np.asarray(b).dtype), name
            if values and np.asarray(a).dtype.kind == "f":
                # ONNX Runtime fuses other nodes, or keeps float16 wider, around an added one.
                close = 2e-3 if a.dtype == np.float16 else 1e-5
                np.testing.assert_allclose(b, a, rtol=close, atol=close, err_msg=name)
            elif values:
                np.testing.assert_array_equal(b, a, err_msg=name)


def check_surgery(proto, feeds, same):
    def checked(net):
        result = net.to_proto()
        onnx.checker.check_model(result)
        return result

    net = nw.Net(proto)
    same(run(checked(net.cut()), feeds))

    init, predict = (nw.Net(checked(half)) for half in net.split_init())
    assert not init.inputs
    assert not predict.ir.graph.initializers
    same(predict.run(feeds | init.run()))
    same(run(checked(nw.Net.complete(init, predict)), feeds))

    ends = [*proto.graph.input, *proto.graph.output]
    others = {info.name for info in ends if not info.type.HasField("tensor_type")}
    for name in dict.fromkeys([*net.inputs, *net.weights, *net.outputs]):
        is_read = net.consumers(name) or name in net.outputs
        if is_read and name not in others and not (name in net.inputs and name in net.outputs):
            assert net.reroute(name, lambda op, x: op.Identity(x)) > 0
    same(run(checked(net), feeds))


def check_edits(proto, feeds, same):
    """Each edit keeps the outputs. `to_opset` and `set_shape` may also be refused."""

    def checked(net):
        onnx.checker.check_model(result := net.to_proto())
        return result

    net = nw.Net(proto)
    for node in list(net.ir.graph):
        arguments = {name: item.value for name, item in node.attributes.items()}
        is_plain = all(isinstance(v, int | float | str | tuple | list) for v in arguments.values())
        if is_plain and not node.domain and all(value.name for value in node.outputs):
            net.replace(node, functools.partial(rebuilt, node, arguments))
    same(run(checked(net), feeds))

    for opset in max(net.opset - 3, 7), 23:
        with contextlib.suppress(GraphError), warnings.catch_warnings(action="ignore"):
            (net := nw.Net(proto)).to_opset(opset)
            same(run(checked(net), feeds))
            TOTALS["converted"] += 1

    net = nw.Net(proto)
    for name in net.inputs[:1]:
        front = net.cut([name], [name])
        same(run(checked(nw.Net.join(front, net, connect={name: name})), feeds))
        if isinstance(feeds[name], np.ndarray) and feeds[name].ndim:
            with contextlib.suppress(GraphError):
                net.set_shape(name, ["N", *feeds[name].shape[1:]])
                same(run(checked(net), feeds))
                TOTALS["freed"] += 1


def rebuilt(node, arguments, op, *inputs):
    return getattr(op, node.op_type)(*inputs, _outputs=len(node.outputs), **arguments)


def check_lossless_export(proto, feeds, same):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(proto, source := Path(folder, "source.onnx"))
        report = nw.export(source, path := Path(folder, "small.onnx"))
        assert report.size == path.stat().st_size <= source.stat().st_size
        same(run(onnx.load(path), feeds))


def check(case, checker):
    """Return how many variants of a case ONNX Runtime runs, having checked each."""
    count = 0
    for proto, feeds, expected in variants(case):
        values = not any(word in case.name for word in RANDOM)
        checker(proto, feeds, functools.partial(assert_equal, expected, values=values))
        count += 1
    return count


def main():
    checkers = [check_surgery, check_edits, check_lossless_export]
    for checker in checkers:
        if sys.argv[1:] and checker.__name__.removeprefix("check_") not in sys.argv:
            continue
        for case in cases():
            try:
                count = check(case, checker)
                TOTALS.update({f"{checker.__name__} cases": count > 0, "variants": count})
            except Exception as error:
                TOTALS["failures"] += 1
                print(checker.__name__, case.name, repr(error)[:300], flush=True)
    print(dict(TOTALS))
    sys.exit(bool(TOTALS["failures"]))


if __name__ == "__main__":
    main()

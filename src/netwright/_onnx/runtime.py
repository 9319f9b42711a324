"""Run a model on ONNX Runtime."""

import ctypes
import os
import re
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from netwright._onnx import storage
from netwright._onnx.proto import serde
from netwright._onnx.proto.external import StoredTensor
from netwright._onnx.walk import tensor_slots
from netwright._private.onnxruntime import drop_source
from netwright.errors import GraphError

_FOLDER_OPTION = "session.model_external_initializers_file_folder_path"
# The types that ONNX Runtime does not convert to and from NumPy itself.
_UNUSUAL_TYPE = re.compile(r"tensor\((bfloat16|float[468]e\w+|u?int[24])\)")

# If ONNX Runtime was imported before netwright, this is the only switch that it still obeys.
if os.environ.get("ORT_DISABLE_TELEMETRY", "").lower() not in ("0", "false", "no", "off"):
    onnxruntime.disable_telemetry_events()


class SlowRunError(GraphError):
    """A run was stopped, because it took longer than its session's `patience` in seconds."""


class Session:
    """A loaded model, whose failures are `GraphError`s. Options are ONNX Runtime's defaults."""

    def __init__(
        self,
        model: ir.Model | onnx.ModelProto | Path,
        *,
        optimise: bool = True,
        threads: int | None = None,
        patience: float | None = None,
    ) -> None:
        self._patience = patience
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = 4
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        source = os.fspath(model) if isinstance(model, Path) else self._source(model, options)
        try:
            self._session = onnxruntime.InferenceSession(
                source, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # its errors share no other base
            raise GraphError(f"ONNX Runtime cannot load the net: {_reason(error)}") from None
        drop_source(self._session)
        self.outputs = self._session.get_outputs()
        ends = (*self._session.get_inputs(), *self.outputs)
        self._is_unusual = any(_UNUSUAL_TYPE.fullmatch(end.type) for end in ends)

    def _source(
        self, model: ir.Model | onnx.ModelProto, options: onnxruntime.SessionOptions
    ) -> bytes | str:
        if isinstance(model, onnx.ModelProto):
            return model.SerializeToString()
        tensors = [tensor for tensor, _ in tensor_slots(model)]
        stored = [tensor for tensor in tensors if isinstance(tensor, StoredTensor)]
        if storage.is_light(model):
            return storage.inlined(model).SerializeToString()
        folders = {Path(tensor.base_dir) for tensor in stored}
        inside = storage.weight_bytes(model) - sum(tensor.nbytes for tensor in stored)
        if len(folders) == 1 and inside < 2**30 and all(t.file.is_usable() for t in stored):
            options.add_session_config_entry(_FOLDER_OPTION, os.fspath(folders.pop()))
            return serde.to_proto(model).SerializeToString()
        self._folder = tempfile.TemporaryDirectory(prefix="netwright-", ignore_cleanup_errors=True)
        path = Path(self._folder.name, "model.onnx")
        storage.write(model, path, is_scratch=True)
        return os.fspath(path)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        names = [output.name for output in self.outputs]
        options = onnxruntime.RunOptions()
        timer = threading.Timer(self._patience or 0, setattr, (options, "terminate", True))
        try:
            if self._patience:
                timer.start()
            if self._is_unusual:
                values = {name: _to_ort(array) for name, array in feeds.items()}
                results = list(
                    map(_from_ort, self._session.run_with_ort_values(names, values, options))
                )
            else:
                results = self._session.run(names, dict(feeds), options)
        except Exception as error:
            if options.terminate:
                raise SlowRunError(f"the net did not finish in {self._patience:g} s") from None
            raise GraphError(f"ONNX Runtime cannot run the net: {_reason(error)}") from None
        finally:
            timer.cancel()
        return dict(zip(names, results, strict=True))


def _reason(error: Exception) -> str:
    """Drop the status codes and the C++ source locations."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    return " ".join(re.sub(r"\S+\.(cc|h|cpp):\d+ ([^(]*\(.*?\)( const)? )?", "", text).split())


def _to_ort(array: np.ndarray) -> onnxruntime.OrtValue:
    tensor = ir.Tensor(np.asarray(array))
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.dtype.value)
    ctypes.memmove(value.data_ptr(), tensor.tobytes(), tensor.nbytes)
    return value


def _from_ort(value: onnxruntime.OrtValue) -> np.ndarray:
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=data)
    return np.array(onnx.numpy_helper.to_array(tensor))

"""Trace recurrent layers as ONNX has them: on a padded batch, with the length of each sequence.

By itself, `torch.export` fixes the length of a recurrent layer's output, and cannot follow packing,
whose sizes depend on values. With `Packing`, a `PackedSequence` holds the padded
batch as its data, and only recurrent layers and `pad_packed_sequence` may read it.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from netwright.errors import ExportError

State = Tensor | tuple[Tensor, ...]

# ONNX's operator, its attributes for one direction, and where it has each of PyTorch's gates.
_CELLS: dict[str, tuple[str, list[str], list[int]]] = {
    "LSTM": ("LSTM", ["Sigmoid", "Tanh", "Tanh"], [0, 3, 1, 2]),
    "GRU": ("GRU", ["Sigmoid", "Tanh"], [1, 0, 2]),
    "RNN_TANH": ("RNN", ["Tanh"], [0]),
    "RNN_RELU": ("RNN", ["Relu"], [0]),
}


class Packing:
    """Stands in for the functions that pack and pad, and for recurrent layers."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.lengths: dict[Tensor, Tensor] = {}  # by the stand-in for `batch_sizes`

    @contextmanager
    def running(self, module: nn.Module) -> Iterator[None]:
        stock = (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward)
        with ExitStack() as undo:
            for layer in module.modules():
                if getattr(getattr(layer, "forward", None), "__func__", None) in stock:
                    vars(layer)["forward"] = partial(_forward, layer, self)
                    undo.callback(vars(layer).pop, "forward")
            yield

    def pack(self, padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        # Being empty, it makes `pad_packed_sequence` ask for length 0 if it has no total_length.
        batch_sizes = torch.empty(0, dtype=torch.int64)
        self.lengths[batch_sizes] = lengths
        return padded.transpose(0, 1) if batch_first else padded, batch_sizes

    def pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, filler: float, total: int
    ) -> tuple[Tensor, Tensor]:
        lengths = self.lengths[batch_sizes]
        is_open = isinstance(total, int) and total == 0
        steps = torch.arange(lengths.max().item() if is_open else total, device=data.device)
        is_real = steps.unsqueeze(1) < lengths.to(data.device)
        data = data.index_select(0, steps.clamp(max=data.shape[0] - 1))
        data = torch.where(is_real[(..., *[None] * (data.ndim - 2))], data, filler)
        return data.transpose(0, 1) if batch_first else data, lengths


def _forward(
    layer: Any, packing: Packing, input: Tensor | PackedSequence, hx: State | None = None
) -> object:
    if layer.proj_size:
        raise ExportError(
            "the module has an LSTM with proj_size, which ONNX's LSTM lacks. Train one without it, "
            "or write its steps as a loop and export that for one length."
        )
    first = [] if hx is None else [hx] if isinstance(hx, Tensor) else list(hx)
    if isinstance(input, PackedSequence):
        first = _in_order(first, input.sorted_indices)
        lengths = packing.lengths[input.batch_sizes].int()
        data, last = _run(layer, packing.opset, input.data, lengths, first)
        last = _in_order(last, input.unsorted_indices)
        output: object = input._replace(data=data)
    elif input.ndim == 3:
        time = int(layer.batch_first)
        data, last = _run(layer, packing.opset, input.movedim(time, 0), None, first)
        output = data.movedim(0, time)
    else:
        return type(layer).forward(layer, input, hx)
    return output, tuple(last) if len(last) > 1 else last[0]


def _run(
    layer: nn.RNNBase, opset: int, data: Tensor, lengths: Tensor | None, first: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Put [steps, batch, features] through ONNX's own operator, and return the last states too."""
    operator, activations, _ = _CELLS[layer.mode]
    ways = 1 + layer.bidirectional
    width = layer.hidden_size
    steps, batch = data.shape[:2]
    count = 2 if operator == "LSTM" else 1
    last = []
    for depth in range(layer.num_layers):
        starts = [state[depth * ways : (depth + 1) * ways] for state in first]
        data, *states = torch.onnx.ops.symbolic_multi_out(
            operator,
            [data, *_weights(layer, depth), lengths, *starts],
            {
                "hidden_size": width,
                "direction": "bidirectional" if layer.bidirectional else "forward",
                "activations": activations * ways,
                **({"linear_before_reset": 1} if operator == "GRU" else {}),
            },
            dtypes=[data.dtype] * (1 + count),
            shapes=[[steps, ways, batch, width], *[[ways, batch, width]] * count],
            version=opset,
        )
        data = data.transpose(1, 2).flatten(2)
        last.append(states)
    return data, [torch.cat(parts) for parts in zip(*last, strict=True)]


def _in_order(states: list[Tensor], indices: Tensor | None) -> list[Tensor]:
    return states if indices is None else [state.index_select(1, indices) for state in states]


def _weights(layer: nn.RNNBase, depth: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return ONNX's W, R and B."""
    order = _CELLS[layer.mode][2]

    def stacked(kind: str) -> Tensor:
        names = [f"{kind}_l{depth}", f"{kind}_l{depth}_reverse"][: 1 + layer.bidirectional]
        ways = [getattr(layer, name).chunk(len(order)) for name in names]
        return torch.stack([torch.cat([gates[index] for index in order]) for gates in ways])

    bias = torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1) if layer.bias else None
    return stacked("weight_ih"), stacked("weight_hh"), bias

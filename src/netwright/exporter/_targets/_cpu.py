"""Native ONNX Runtime on a CPU, with default session options or after conversion to `.ort`."""

from netwright.exporter._fusions._attention import fuse_attention
from netwright.exporter._fusions._loading import dequantise_in_turns
from netwright.exporter._fusions._norms import keep_norms_apart
from netwright.exporter._fusions._projections import pack_projections
from netwright.exporter._fusions._rotary import fuse_rotary_embeddings
from netwright.exporter._schemes._target import Target

CPU = Target(
    name="cpu",
    kernels=frozenset({"MatMulInteger", "QLinearConv", "MatMulNBits"}),
    integer_cost=0.42,  # the mean of AVX2 and of AVX-512 with VNNI
    fusions={
        "size": [keep_norms_apart, dequantise_in_turns],
        "speed": [
            keep_norms_apart,
            fuse_attention,
            fuse_rotary_embeddings,
            pack_projections,
            dequantise_in_turns,
        ],
    },
)

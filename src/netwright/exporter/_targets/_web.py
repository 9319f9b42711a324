"""onnxruntime-web and transformers.js: fast in WebAssembly, and right on WebGPU.

WebAssembly has no fast MatMulNBits. WebGPU hands the integer operators to WebAssembly, and takes
float16 only on devices with the `shader-f16` feature. The build that transformers.js loads has no
int16.
"""

from netwright.exporter._fusions._loading import dequantise_in_turns
from netwright.exporter._fusions._norms import keep_norms_apart
from netwright.exporter._schemes._target import Target

_FUSIONS = [keep_norms_apart, dequantise_in_turns]

WEB = Target(
    name="web",
    kernels=frozenset({"MatMulInteger", "QLinearConv"}),
    integer_cost=0.45,
    fusions={"size": _FUSIONS, "speed": _FUSIONS},
    has_16_bit_types=False,
    memory=2**32,
    is_downloaded=True,
)

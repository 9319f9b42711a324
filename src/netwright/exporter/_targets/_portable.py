"""Any ONNX runtime, such as OpenVINO: standard operators, with integer layers in the QDQ form."""

from netwright.exporter._schemes._target import Target

PORTABLE = Target(
    name="portable",
    kernels=frozenset({"MatMulInteger", "QLinearConv", "MatMulNBits"}),
    integer_cost=0.42,
    fusions={"size": [], "speed": []},
    needs_qdq=True,
)

"""Check the Triton kernels, in a process of their own because Triton picks its mode at import.

`interpreted` and the longer `soak` need TRITON_INTERPRET=1, `compiled` builds them for an H100
without running them, and `gpu` runs every token count on a GPU.
"""

import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from netwright.embedding._bags import Table
from netwright.embedding._cuda import _kernels
from tests.embedding.reference import COUNTS, SPREADS, defined_sum, make_ids


def check(device, spread, count, dtype=torch.float32, width=5, *, bags=False):
    ids, values = make_ids(spread, count, 50), torch.randn(count, width).to(dtype)
    sources, scales, each, skipped = None, None, values, -1
    if bags:
        sources, scales, skipped = torch.arange(count) // 3, torch.randn(count), 2
        each = values[sources].float() * scales[:, None]
    expected = defined_sum(each[ids != skipped], ids[ids != skipped], 50, dtype)
    inputs = [None if t is None else t.to(device) for t in (values, ids, sources, scales)]
    for strategy in ("direct", "sorted"):
        table = Table(50, width, dtype, "table", skipped, strategy, sparse=bags)
        rows, sums = _kernels.sum_rows(table, *inputs)
        assert torch.equal(sums.cpu(), expected[rows.cpu()] if bags else expected), (
            count,
            strategy,
        )
        assert not bags or rows.tolist() == sorted(set(ids.tolist()) - {skipped})


def run(device, cases):
    for spread, count in cases:
        check(device, spread, count)
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        check(device, "zipf", 40, dtype)
    check(device, "zipf", 60, torch.bfloat16, 130, bags=True)


def compile_for_h100():
    common = {
        "values": "*bf16",
        "sources": "*i64",
        "scales": "*fp32",
        "sums": "*fp32",
        "width": "i32",
    }
    for kernel, own in {
        _kernels._sorted: {"tokens": "*i64", "starts": "*i64"},
        _kernels._direct: {"ids": "*i64", "count": "i32", "skipped": "i32", "leads": "*i8"},
    }.items():
        for absent in ({}, {"sources": None, "scales": None}):
            constants = absent | {"COLUMNS": 128}
            signature = common | own | dict.fromkeys(constants, "constexpr")
            source = triton.compiler.ASTSource(kernel, signature, constants)
            built = triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": False})
            assert "add.rn.f32" in built.asm["ptx"]
            assert not re.search(r"\b(fma|atom)\.", built.asm["ptx"])


if sys.argv[1] == "compiled":
    compile_for_h100()
elif sys.argv[1] == "gpu":
    run("cuda", [(spread, count) for spread in SPREADS for count in COUNTS])
elif sys.argv[1] == "soak":
    run("cpu", [("equal", 256), ("equal", 769), ("uniform", 255), ("zipf", 1025)])
else:
    _kernels._WINDOW = triton.language.constexpr(16)  # so that few tokens span several
    run("cpu", [("equal", 0), ("equal", 1), ("equal", 257), ("uniform", 40)])

"""Compile CPU kernels with Numba, keep them on disk, and run them on PyTorch's own threads.

Numba's threading layers are never started: they reset PyTorch's thread count, may bring a second
pool of threads, and kill a forked process. `spread` calls `torch_parallel_for` of PyTorch's
stable C interface instead, so `torch.set_num_threads` governs and a kernel is compiled once.

Kernels find tensors by address, in one record for each table. So one compiled kernel serves any
number of tables, and its caller must check their sizes and keep them alive.
"""

import contextlib
import ctypes
import math
import os
import struct
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar, cast

import llvmlite.binding
import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from numpy.typing import NDArray

Generate = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value | None]
Definition = tuple[Signature, Generate]  # of an intrinsic
Tag = NDArray[np.generic]
_Function = TypeVar("_Function", bound=Callable[..., object])

# Empty arrays, whose types tell Numba which dtype to compile a kernel for. It has no 16-bit
# floats, so integers stand for them.
TAGS: dict[torch.dtype, Tag] = {
    torch.float32: np.empty(0, np.float32),
    torch.float64: np.empty(0, np.float64),
    torch.bfloat16: np.empty(0, np.uint16),
    torch.float16: np.empty(0, np.int16),
}
# Enough tasks that a thread which is slow or late holds up none of the others.
TASKS_PER_THREAD = 8
# Below this much memory traffic a task, starting it costs more than it saves.
_BYTES_PER_TASK = 128 << 10
# Kernels allocate nothing and raise nothing, so they need no reference counts or error paths.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_LIBRARY_NAMES = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}

# Numba's cache notices a change to a kernel's own file, but not to the files that it builds on.
_FOUNDATIONS = zlib.crc32(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
)
_is_forked = False


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls, at its first call with each set of types."""
    function.__qualname__ += f"_{_FOUNDATIONS:08x}"
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no writable folder: each process compiles anew
        compiled.enable_caching()
    return cast(_Function, compiled)


def part(function: _Function) -> _Function:
    """Compile a function that only kernels call."""
    compiled = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
    # Numba would compile it again for each constant that a variable of its caller starts with.
    template = compiled.get_call_template
    compiled.get_call_template = lambda args, kws: template([*map(types.unliteral, args)], kws)
    return cast(_Function, compiled)


def packer(record: type[tuple[float, ...]]) -> Callable[..., bytes]:
    """Return a function that packs the fields of a named tuple of ints and floats for `unpack`."""
    kinds = record.__annotations__.values()
    return struct.Struct("".join("d" if kind is float else "n" for kind in kinds)).pack


@intrinsic
def unpack(
    _: Context, record: types.NamedTupleClass, packed: types.Bytes, index: types.Integer
) -> Definition:
    """Return one of the records that were packed and joined."""
    kinds = record.instance_class.__annotations__.values()
    fields = [types.float64 if kind is float else types.int64 for kind in kinds]
    result = types.BaseTuple.from_types(fields, record.instance_class)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        start = context.make_array(packed)(context, builder, args[1]).data
        records = builder.bitcast(start, context.get_value_type(result).as_pointer())
        return builder.load(builder.gep(records, [args[2]]), align=1)

    return result(record, packed, types.int64), generate


def thread_count() -> int:
    """OpenMP's threads do not survive a fork, and waiting for them hangs."""
    return 1 if _is_forked else torch.get_num_threads()


def threads_and_tasks(traffic: int, available: int) -> tuple[int, int]:
    """Return how many threads should share work that moves `traffic` bytes, in how many tasks."""
    most = traffic // _BYTES_PER_TASK
    if most < 2 or available == 1:
        return 1, 1
    threads = min(available, most)
    return threads, threads * min(TASKS_PER_THREAD, math.isqrt(most // threads))


@intrinsic
def spread(
    typing_context: Context,
    work: types.Dispatcher,
    threads: types.Integer,
    tasks: types.Integer,
    args: types.BaseTuple,
) -> Definition:
    """Call the part `work(task, thread, *args)` for each task in turn, on any thread that is free.

    `thread` is below `threads`, and no two calls that run at once have the same. Return whether
    all calls returned true.
    """
    work_signature = work.get_call_type(typing_context, (types.int64, types.int64, *args), {})
    compiled = work.dispatcher.overloads[work_signature.args]
    i64 = ir.IntType(64)
    pointer = ir.IntType(8).as_pointer()

    def define_thread(context: BaseContext, module: ir.Module, job_type: ir.Type) -> ir.Function:
        signature = ir.FunctionType(ir.VoidType(), [i64, i64, pointer])
        thread = ir.Function(module, signature, module.get_unique_name("spread.thread"))
        thread.linkage = "internal"
        builder = ir.IRBuilder(thread.append_basic_block())
        job = builder.bitcast(thread.args[2], job_type.as_pointer())
        counter, failed, tasks, args = (cgutils.gep_inbounds(builder, job, 0, n) for n in range(4))
        tasks = builder.load(tasks)
        args = cgutils.unpack_tuple(builder, builder.load(args))
        claim = thread.append_basic_block()
        builder.branch(claim)
        builder.position_at_end(claim)
        # The locked instruction also orders the last task's streamed stores before the return.
        task = builder.atomic_rmw("add", counter, i64(1), "seq_cst")
        with builder.if_then(builder.icmp_signed(">=", task, tasks)):
            builder.ret_void()
        _, succeeded = context.call_internal_no_propagate(
            builder, compiled.fndesc, work_signature, [task, thread.args[0], *args]
        )
        with builder.if_then(builder.not_(succeeded), likely=False):
            builder.store(i64(1), failed)
        builder.branch(claim)
        return thread

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        threads, tasks, args = values[1:]
        context.add_linking_libs([compiled.library])
        fields = cgutils.make_anonymous_struct(builder, [i64(0), i64(0), tasks, args])
        job = cgutils.alloca_once_value(builder, fields)
        thread = builder.bitcast(define_thread(context, builder.module, fields.type), pointer)
        parallel_for = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(ir.IntType(32), [i64, i64, i64, pointer, pointer]),
            "torch_parallel_for",
        )
        builder.call(parallel_for, [i64(0), threads, i64(1), thread, builder.bitcast(job, pointer)])
        return cgutils.is_null(builder, builder.load(cgutils.gep_inbounds(builder, job, 0, 1)))

    return types.boolean(work, types.int64, types.int64, args), generate


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


_torch = ctypes.CDLL(_LIBRARY_NAMES.get(sys.platform, "libtorch_cpu.so"))  # loaded already
_parallel_for = ctypes.cast(_torch.torch_parallel_for, ctypes.c_void_p)
llvmlite.binding.add_symbol("torch_parallel_for", _parallel_for.value)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)

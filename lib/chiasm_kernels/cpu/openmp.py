"""Runs a helper on every thread of torch's own OpenMP team.

Numba's `prange` may start a second pool, whose spinning threads then fight torch's for the cores. It also
doubles the time to compile, which a first start has to wait for.
"""

import ctypes
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from chiasm_kernels.cpu.codegen import INT64, Array, least
from chiasm_kernels.cpu.jit import MOST_THREADS

_INT32 = ir.IntType(32)
_TASK = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
_OPENMP = {
    "GOMP_parallel": ir.FunctionType(ir.VoidType(), [_TASK.as_pointer(), cgutils.voidptr_t, _INT32, _INT32]),
    "omp_get_max_threads": ir.FunctionType(_INT32, []),
    "omp_get_thread_num": ir.FunctionType(_INT32, []),
    "omp_get_num_threads": ir.FunctionType(_INT32, []),
}

_torch = ctypes.CDLL(torch._C.__file__)  # a look-up also searches the libraries that it links
HAS_OPENMP = all(hasattr(_torch, name) for name in _OPENMP)
if HAS_OPENMP:
    for _name in _OPENMP:
        binding.add_symbol(f"chiasm_{_name}", ctypes.cast(getattr(_torch, _name), ctypes.c_void_p).value)


def _call_openmp(builder: Any, name: str, *values: Any) -> Any:
    return builder.call(cgutils.get_or_insert_function(builder.module, _OPENMP[name], f"chiasm_{name}"), values)


def _on_every_thread(typing_context: Any, share: Any, arguments: Any) -> Any:
    """Call share(thread, threads, *arguments) on `torch.get_num_threads()` threads, and wait for them."""
    share_signature = share.get_call_type(typing_context, (types.int64, types.int64, *arguments), {})

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        packed = cgutils.alloca_once_value(builder, values[1])
        compiled = share.dispatcher.overloads[share_signature.args]
        context.add_linking_libs([compiled.library])

        task = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
        task.linkage = "internal"
        inside = ir.IRBuilder(task.append_basic_block())
        queries = ("omp_get_thread_num", "omp_get_num_threads")
        place = [inside.sext(_call_openmp(inside, query), ir.IntType(64)) for query in queries]
        unpacked = cgutils.unpack_tuple(inside, inside.load(inside.bitcast(task.args[0], packed.type)))
        context.call_internal_no_propagate(inside, compiled.fndesc, share_signature, [*place, *unpacked])
        inside.ret_void()

        threads = least(builder, _call_openmp(builder, "omp_get_max_threads"), _INT32(MOST_THREADS))
        _call_openmp(builder, "GOMP_parallel", task, builder.bitcast(packed, cgutils.voidptr_t), threads, _INT32(0))

    return types.void(share, arguments), generate


def _claim(typing_context: Any, turn: Any) -> Any:
    """The next number, counted in turn[0]. No two threads get the same."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", Array(context, builder, turn, values[0]).pointer(INT64), INT64(1), "monotonic")

    return types.int64(turn), generate


on_every_thread = intrinsic(_on_every_thread)
claim = intrinsic(_claim)

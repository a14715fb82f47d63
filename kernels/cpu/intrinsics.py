"""Machine operations that Numba does not reach by itself."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_PAIR = ir.VectorType(_INT64, 2)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, at: int) -> Any:
    """The address of flat element arguments[at + 1] of the array arguments[at]."""
    array = context.make_array(signature.args[at])(context, builder, arguments[at])
    index = context.cast(builder, arguments[at + 1], signature.args[at + 1], types.intp)
    return builder.gep(array.data, [index])


def _add_pair(_: Any, sums: Any, cell: Any, terms: Any, term: Any) -> Any:
    """Adds two adjacent int64 to two others in one vector operation; indices are flat."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (
            builder.bitcast(
                _address(context, builder, signature, arguments, at), _PAIR.as_pointer()
            )
            for at in (0, 2)
        )
        total = builder.add(builder.load(target, align=8), builder.load(source, align=8))
        builder.store(total, target, align=8)

    return types.void(sums, cell, terms, term), generate


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, 0)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, keep_near, data = (ir.Constant(_INT32, flag) for flag in (0, 3, 1))
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), read, keep_near, data])

    return types.void(array, index), generate


add_pair = intrinsic(_add_pair)
prefetch = intrinsic(_prefetch)

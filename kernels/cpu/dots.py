"""Dot products in vector registers that round alike on every processor.

Numba vectorises a sum only under fastmath, where the order follows the register width.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

TILE = 1024
_LANES = 4
_SUMS = ir.VectorType(ir.DoubleType(), _LANES)


def _fetch_ahead(builder: Any, address: Any) -> None:
    flags = [cgutils.int32_t(flag) for flag in (0, 2, 1)]  # to read, into the second cache, as data
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *(flag.type for flag in flags)])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), *flags])


def _dot_products(_: Any, lefts: Any, rights: Any, out: Any) -> Any:
    """Writes every left . right to float64 `out`, the rights varying fastest.

    Both are tuples of contiguous float vectors. All are read to the first one's length,
    which must be a multiple of four. Meanwhile the lefts' next TILE is fetched from memory.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, right = (
            [
                context.make_array(kind)(context, builder, array)
                for kind, array in zip(kinds, cgutils.unpack_tuple(builder, arrays), strict=True)
            ]
            for kinds, arrays in zip((lefts, rights), arguments[:2], strict=True)
        )

        def load(array: Any, at: Any) -> Any:
            lanes = ir.VectorType(array.data.type.pointee, _LANES)
            address = builder.bitcast(builder.gep(array.data, [at]), lanes.as_pointer())
            values = builder.load(address, align=1)
            return values if lanes == _SUMS else builder.fpext(values, _SUMS)

        sums = [cgutils.alloca_once_value(builder, _SUMS(None)) for _ in product(left, right)]
        size = left[0].nitems
        with cgutils.for_range_slice(builder, size.type(0), size, size.type(_LANES)) as (at, _):
            for array in left:
                _fetch_ahead(builder, builder.gep(array.data, [builder.add(at, size.type(TILE))]))
            factors = product(*([load(array, at) for array in side] for side in (left, right)))
            for total, (a, b) in zip(sums, factors, strict=True):
                builder.store(builder.fadd(builder.load(total), builder.fmul(a, b)), total)
        target = context.make_array(out)(context, builder, arguments[2]).data
        for place, total in enumerate(sums):
            value = ir.DoubleType()(0.0)
            for lane in range(_LANES):
                term = builder.extract_element(builder.load(total), size.type(lane))
                value = builder.fadd(value, term)
            builder.store(value, builder.gep(target, [size.type(place)]))

    return types.void(lefts, rights, out), generate


dot_products = intrinsic(_dot_products)

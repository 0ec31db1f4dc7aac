"""Every use of Numba's code generation API: machine instructions that compiled Python cannot express."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def call_address(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at ``address`` with a tuple of integer ``arguments``, and return its ``int`` result.

    In the C calling conventions the caller removes the arguments, so there may be more than the function declares.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unpacked = cgutils.unpack_tuple(builder, values[1])
        function_type = ir.FunctionType(ir.IntType(32), [argument.type for argument in unpacked])
        return builder.call(builder.inttoptr(values[0], function_type.as_pointer()), unpacked)

    return numba.int32(address, arguments), generate_code


@intrinsic
def increment_counter(_: Any, address: Any) -> Any:
    """Add 1 to the int64 at ``address``."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.inttoptr(values[0], context.get_value_type(numba.int64).as_pointer())
        builder.store(builder.add(builder.load(pointer), context.get_constant(numba.int64, 1)), pointer)

    return numba.void(numba.intp), generate_code


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading the element of ``array`` at the flat ``index`` into the CPU cache."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = context.make_array(signature.args[0])(context, builder, values[0]).data
        address = builder.bitcast(builder.gep(start, [values[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # read access, all cache levels, data

    return numba.void(array, numba.intp), generate_code

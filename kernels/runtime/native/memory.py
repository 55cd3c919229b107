"""Pointers, argument records and local arrays inside kernels."""

import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils

from spmd.kernels.runtime.abi import BytePtr, FloatPtr, HalfPtr, IntPtr, LongPtr, Pointer
from spmd.kernels.runtime.native.language import (
    NUMBA_TYPES,
    Builder,
    FloatsPtr,
    IntsPtr,
    Value,
    call,
    define,
    instruction,
)

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
LOCAL_VECTORS = 32


def _type_offset(base: Any, items: Any) -> Any:
    moves = isinstance(base, types.CPointer) and isinstance(items, types.Integer)
    return base(base, types.int64) if moves else None


for _add in (operator.add, operator.iadd):
    define(
        _add,
        _type_offset,
        lambda context, b, signature, args: b.gep(args[0], [args[1]]),
        types.CPointer,
        types.Integer,
    )


def _converter[T](kind: type[T], emit: Callable[[Any, Builder, Any, Value], Value]) -> Any:
    def convert(address: Pointer[Any]) -> T:
        raise NotImplementedError("only kernels can call this")

    define(
        convert,
        lambda given: NUMBA_TYPES[kind](given),
        lambda context, b, signature, args: emit(context, b, signature.return_type, args[0]),
    )
    return convert


def _caster[T](kind: type[T]) -> Callable[[Pointer[Any]], T]:
    def emit(context: Any, b: Builder, result: Any, address: Value) -> Value:
        return b.bitcast(address, context.get_value_type(result))

    return cast(Callable[[Pointer[Any]], T], _converter(kind, emit))


as_bytes, as_halves, as_ints = _caster(BytePtr), _caster(HalfPtr), _caster(IntPtr)
as_longs, as_floats = _caster(LongPtr), _caster(FloatPtr)
as_int_vectors = _caster(IntsPtr)


def reader[T](record: type[T]) -> Callable[[Pointer[Any]], T]:
    """A kernel function that loads a NamedTuple from where `abi.record` laid it out."""
    kinds = [
        types.float64 if kind is float else NUMBA_TYPES[kind]
        for kind in record.__annotations__.values()
    ]
    NUMBA_TYPES[record] = types.BaseTuple.from_types(kinds, record)

    def emit(context: Any, b: Builder, result: Any, address: Value) -> Value:
        return b.load(b.bitcast(address, context.get_value_type(result).as_pointer()), align=8)

    return cast(Callable[[Pointer[Any]], T], _converter(record, emit))


def _local_vectors(b: Builder, kind: type) -> Value:
    vector = NUMBA_TYPES[kind].dtype.llvm
    array = cgutils.alloca_once(b, ir.ArrayType(vector, LOCAL_VECTORS))
    return b.bitcast(array, vector.as_pointer())


@instruction
def float_registers(b: Builder) -> FloatsPtr:
    """A local array. Indexed only by constants, as in unrolled loops, it lives in registers."""
    return cast(FloatsPtr, _local_vectors(b, FloatsPtr))


@instruction
def int_registers(b: Builder) -> IntsPtr:
    return cast(IntsPtr, _local_vectors(b, IntsPtr))


@instruction
def long_registers(b: Builder) -> LongPtr:
    return cast(LongPtr, cgutils.alloca_once(b, I64, LOCAL_VECTORS))


@instruction
def align_stack(b: Builder) -> None:
    """Aligns the caller's stack. A spill that straddles two pages nearly halves its speed."""
    b.function.attributes.add("nounwind")  # llvmlite prints nothing of a set with no names
    b.function.attributes.alignstack = 64


@instruction
def opaque(b: Builder, value: int) -> int:
    """Hides a constant from LLVM, so that a loop of that length is not unrolled."""
    return cast(int, b.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [value], side_effect=False))


def _prefetch(b: Builder, address: Value, locality: int) -> None:
    place = b.bitcast(address, I8.as_pointer())
    call(b, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(locality), I32(1))


@instruction
def prefetch(b: Builder, address: Pointer[Any]) -> None:
    """Starts reading a cache line. Any address is safe."""
    _prefetch(b, address, 3)


@instruction
def prefetch_to_l2(b: Builder, address: Pointer[Any]) -> None:
    """Prefetches into L2 only. For streaming from memory, that can be nearly twice as fast."""
    _prefetch(b, address, 2)


def _emit_foreign_call(context: Any, b: Builder, signature: Any, args: Any) -> Value:
    function, *operands = args
    kind = ir.FunctionType(I32, [operand.type for operand in operands])
    return b.sext(b.call(b.inttoptr(function, kind.as_pointer()), operands), I64)


def call_address(function: int, *operands: int | Pointer[Any]) -> int:
    """Calls the C function at an address, with integers and pointers. It may return an int."""
    raise NotImplementedError("only kernels can call this")


define(call_address, lambda *given: types.int64(*map(types.unliteral, given)), _emit_foreign_call)

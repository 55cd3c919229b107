"""What kernels add to numba: vector and pointer types, and functions written in LLVM IR."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Self, cast, get_origin

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

from spmd.kernels.formats import LANES
from spmd.kernels.runtime.abi import BytePtr, FloatPtr, HalfPtr, IntPtr, LongPtr, Pointer

Builder = Any  # llvmlite's IRBuilder
Value = Any  # an LLVM value, which is what every argument is inside an @instruction


class Floats:
    """16 lanes of float32."""

    if TYPE_CHECKING:

        def __add__(self, other: Self) -> Self: ...
        def __sub__(self, other: Self) -> Self: ...
        def __mul__(self, other: Self) -> Self: ...
        def __truediv__(self, other: Self) -> Self: ...


class Ints:
    """16 lanes of int32, or of four bytes each."""

    if TYPE_CHECKING:

        def __add__(self, other: Self) -> Self: ...
        def __sub__(self, other: Self) -> Self: ...
        def __and__(self, other: Self) -> Self: ...
        def __or__(self, other: Self) -> Self: ...
        def __xor__(self, other: Self) -> Self: ...
        def __lshift__(self, bits: int) -> Self: ...
        def __rshift__(self, bits: int) -> Self: ...


class FloatsPtr(Pointer[Floats]): ...


class IntsPtr(Pointer[Ints]): ...


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, lane: Any) -> None:
        self.llvm = ir.VectorType(lane, LANES)
        super().__init__(f"{lane}x{LANES}")


register_model(_Vector)(lambda manager, vector: models.PrimitiveModel(manager, vector, vector.llvm))

NUMBA_TYPES: dict[Any, Any] = {
    None: types.none,
    bool: types.boolean,
    int: types.int64,
    float: types.float32,
    Floats: _Vector(ir.FloatType()),
    Ints: _Vector(ir.IntType(32)),
    BytePtr: types.CPointer(types.uint8),
    HalfPtr: types.CPointer(types.uint16),
    IntPtr: types.CPointer(types.int32),
    LongPtr: types.CPointer(types.int64),
    FloatPtr: types.CPointer(types.float32),
}
NUMBA_TYPES[FloatsPtr] = types.CPointer(NUMBA_TYPES[Floats])
NUMBA_TYPES[IntsPtr] = types.CPointer(NUMBA_TYPES[Ints])

OPTIONS = {"error_model": "numpy", "_nrt": False}


def inline[F: Callable[..., Any]](function: F) -> F:
    """Compiles a function into its callers, where constant arguments unroll its loops."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(function, forceinline=True, **wrappers, **OPTIONS))


def define(name: Any, typer: Callable[..., Any], emit: Callable[..., Value], *match: Any) -> None:
    """Teaches numba a function or operator: its signature for given types, and its code."""

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        key = name

        def generic(self, args: tuple[Any, ...], kwargs: object) -> Any:
            return typer(*args)

    templates.infer_global(name, types.Function(Template))
    lower_builtin(name, *(match or [types.VarArg(types.Any)]))(emit)


def instruction[**P, R](emit: Callable[Concatenate[Builder, P], R]) -> Callable[P, R]:
    """Turns `emit(builder, *operands)` into a function that kernels call with the operands."""
    signature = inspect.signature(emit)
    wanted = [parameter.annotation for parameter in signature.parameters.values()][1:]

    def typer(*given: Any) -> Any:
        operands = [
            actual if get_origin(kind) is Pointer else NUMBA_TYPES[kind]
            for kind, actual in zip(wanted, given, strict=True)
        ]
        return NUMBA_TYPES[signature.return_annotation](*operands)

    def lower(context: Any, builder: Builder, _: object, operands: Any) -> Value:
        result = cast(Any, emit)(builder, *operands)
        return context.get_dummy_value() if result is None else result

    define(emit, typer, lower)
    return cast(Callable[P, R], emit)


def call(b: Builder, name: str, result: Any, *operands: Value) -> Value:
    """Calls an LLVM intrinsic or a function of the C library."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), operands)

"""What follows a matmul: its bias, and the activation of a gated one."""

from spmd.kernels.cpu.abi import BiasArgs, GateArgs
from spmd.kernels.cpu.native.rowwise import add_scaled, task_columns
from spmd.kernels.formats import LANES
from spmd.kernels.ops import GELU_CUBIC, GELU_LINEAR, SWIGLU_ALPHA
from spmd.kernels.runtime.abi import BytePtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.vector import exp, fma, load, maximum, minimum, splat, store


@inline
def add_bias(args: BiasArgs, first: int, last: int, scratch: BytePtr) -> None:
    for task in range(first, last):
        own = task_columns(task, args.width)
        start = args.experts[own.row] * args.expert_step if args.expert_step else 0
        add_scaled(args.x + own.at, args.bias + start + own.first, 1.0, own.size)


@inline
def gate(
    args: GateArgs, first: int, last: int, scratch: BytePtr, is_gelu: int, is_oai: int
) -> None:
    """Each activation is x * sigmoid(something)."""
    high, low = splat(args.limit), splat(-args.limit)
    for task in range(first, last):
        own = task_columns(task, args.width)
        for i in range(own.at, own.at + own.size, LANES):
            x = inner = minimum(high, load(args.gate + i))  # in this order, a NaN stays
            up = maximum(low, minimum(high, load(args.up + i)))
            if is_gelu:
                inner = x * fma(x * x, splat(GELU_CUBIC), splat(GELU_LINEAR))
            if is_oai:
                inner, up = x * splat(SWIGLU_ALPHA), up + splat(1.0)
            store(args.out + i, x / (splat(1.0) + exp(splat(0.0) - inner)) * up)

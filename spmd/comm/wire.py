"""The formats in which activations travel. All work on blocks, and none can overflow.

f16    each value divided by the block's peak, then the peak as f32.
q8     int8 codes, then 32 bits of scales. The block's peak has the code 127 and a scale of its
       own, so the other values keep their precision beside the outliers that models are full of.
int8   the activations as an integer matmul quantises them, then the peak as f32. An all-gather
       that feeds such a matmul loses nothing by it.
"""

from typing import NamedTuple

from spmd.comm.native import abi
from spmd.kernels import ops
from spmd.kernels.formats import BLOCK, LANES
from spmd.kernels.runtime.abi import Kernel

LONG_BLOCK = 64
KINDS = {"f32": (abi.F32, 4), "f16": (abi.F16, 2), "q8": (abi.Q8, 1), "int8": (abi.INT8, 1)}


class Wire(NamedTuple):
    name: str
    values: int  # in a block

    @classmethod
    def for_all_reduce(cls, name: str, width: int) -> "Wire":
        """A block never spans two rows, so a row's sum does not depend on the rest of the batch."""
        return cls(name, BLOCK if width % LONG_BLOCK else LONG_BLOCK)

    @property
    def block_bytes(self) -> int:
        return self.values * KINDS[self.name][1] + 4 * (self.name != "f32")

    @property
    def plain(self) -> "Wire":
        return Wire("f32", self.values)

    def size(self, values: int) -> int:
        return values // self.values * self.block_bytes

    def converter(self, to: "Wire") -> Kernel:
        constants = KINDS[self.name][0], KINDS[to.name][0], self.values // LANES
        return Kernel("spmd.comm.native.codec:convert", constants)

    @property
    def kernels(self) -> list[Kernel]:
        return [self.plain.converter(self), self.converter(self), self.converter(self.plain)]


F32, F16, INT8 = Wire("f32", LANES), Wire("f16", BLOCK), Wire("int8", BLOCK)


def wire_of(op: ops.AllReduce | ops.AllGather | ops.AllToAll, all_reduce_wire: str) -> Wire:
    if isinstance(op, ops.AllToAll):  # attention magnifies a query's error, so never q8
        return F32 if all_reduce_wire == "f32" else F16
    if isinstance(op, ops.AllGather):
        return INT8 if op.is_quantized else F32
    return Wire.for_all_reduce("f32" if op.is_precise else all_reduce_wire, op.x.width)

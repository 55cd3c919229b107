"""The formats in which activations travel. All work on blocks, and none can overflow.

f16      each value over the block's peak, then the peak as f32.
q8       int8 codes, then 32 bits of scales. The block's peak has the code 127 and a scale of its
         own, so the other values keep their precision beside the outliers that models are full of.
rounded  the int8 that an integer matmul makes of its input, then the peak as f32.
"""

from typing import NamedTuple

from spmd.comm.native import abi
from spmd.kernels import ops
from spmd.kernels.formats import BLOCK, LANES
from spmd.kernels.runtime.abi import Kernel

LONG_BLOCK = 64
KINDS = {"f32": (abi.F32, 4), "f16": (abi.F16, 2), "q8": (abi.Q8, 1), "rounded": (abi.ROUNDED, 1)}


class Wire(NamedTuple):
    name: str
    values: int  # in a block

    @classmethod
    def for_sums(cls, name: str, width: int) -> "Wire":
        """A block never spans two rows, so a row's sum does not depend on its company."""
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


F32, ROUNDED = Wire("f32", LANES), Wire("rounded", BLOCK)


def wire_of(op: ops.AllReduce | ops.AllGather, for_sums: str) -> Wire:
    if isinstance(op, ops.AllGather):
        return ROUNDED if op.is_quantised else F32
    return Wire.for_sums("f32" if op.is_precise else for_sums, op.x.width)

"""A stack of experts whose matrices are stored as [columns, rows], as gpt-oss's are."""

from dataclasses import dataclass

import numpy as np

from spmd.errors import UserError
from spmd.io.sources.integer_groups import WholeTensors
from spmd.io.sources.stored import Stored
from spmd.kernels.formats import Bytes
from spmd.models.selections import Indexes


@dataclass(frozen=True)
class Transposed(Stored):
    whole: WholeTensors

    @classmethod
    def of(cls, stack: Stored, name: str, whole: WholeTensors) -> "Transposed":
        if type(stack) is not Stored or stack.is_quantized or len(stack.shape) != 3:
            raise UserError(f"{name} must be a stack of experts in MXFP4 or in plain floats")
        experts, columns, rows = stack.shape
        return cls(stack.path, stack.offset, stack.kind, (experts, rows, columns), whole)

    def read_bytes(self, rows: Indexes) -> Bytes:
        """The rows are of one expert."""
        _, height, width = self.shape
        start = self.offset + int(rows[0]) // height * self.size // self.shape[0]
        expert = Stored(self.path, start, self.kind, (width, height))
        values = self.whole.read(expert, f"u{int(self.bits) // 8}").take(rows % height, axis=1)
        return np.ascontiguousarray(values.T).view(np.uint8)

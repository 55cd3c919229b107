"""Matrices of 8-bit floats (E4M3), with a scale for each block."""

from dataclasses import dataclass

import numpy as np

from spmd.io.sources.stored import Raw, Stored
from spmd.kernels.formats import Floats
from spmd.models.selections import Indexes

DTYPE = "F8_E4M3"
EXPONENT_DTYPES = "F8_E8M0", "U8"  # of scales that are powers of two


def _every_value() -> Floats:
    exponents, fractions = np.divmod(np.arange(128), 8)
    sizes = (np.minimum(exponents, 1) + fractions / 8) * 2.0 ** (np.maximum(exponents, 1) - 7)
    sizes[-1] = np.nan  # it has no infinity
    return np.concatenate([sizes, -sizes]).astype(np.float32)


VALUES = _every_value()
POWERS = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)


@dataclass(frozen=True)
class ScaledFp8(Stored):
    """A matrix, or a stack of them. The blocks at a matrix's edges may be partial."""

    scales: Stored  # [..., rows of blocks, columns of blocks]
    block: tuple[int, int]

    @property
    def type_name(self) -> str:
        return "FP8"

    def read(self, rows: Indexes) -> Floats:
        matrices, within = np.divmod(rows, self.shape[-2])
        blocks = matrices * self.scales.shape[-2] + within // self.block[0]
        are_powers = isinstance(self.scales, Raw)
        scales = POWERS[self.scales.read_bytes(blocks)] if are_powers else self.scales.read(blocks)
        values: Floats = VALUES[self.read_bytes(rows)]
        with np.errstate(over="ignore", invalid="ignore"):  # repacking refuses what is not finite
            values *= scales.repeat(min(self.block[1], self.shape[-1]), 1)[:, : self.shape[-1]]
        return values

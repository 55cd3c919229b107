"""Matrices of 4-bit floats (E2M1), which are read as GGUF's MXFP4 and NVFP4 blocks."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind

from spmd.errors import UserError
from spmd.io.sources.stored import FLOAT_KINDS, Stored
from spmd.kernels.formats import Bytes, Floats
from spmd.models.selections import Indexes

FIRST_INVALID_SCALE = {Kind.MXFP4: 0xFF, Kind.NVFP4: 0x7F}  # NaN, and above it the negative ones


@dataclass(frozen=True)
class Fp4(Stored):
    """A checkpoint has the scales apart from the codes, and neighbouring codes in one byte."""

    codes: Stored
    scales: Stored

    @property
    def size(self) -> int:
        return self.codes.size

    def read_bytes(self, rows: Indexes) -> Bytes:
        pairs, scales = self.codes.read_bytes(rows), self.scales.read_bytes(rows)
        if (scales >= FIRST_INVALID_SCALE[self.kind]).any():
            raise UserError(f"{self.scales.path} has a scale that is NaN or negative")
        # GGUF has the first half of a scale's codes in the low nibbles.
        halves = np.stack([pairs & 15, pairs >> 4], -1).reshape(scales.size, 2, -1)
        blocks = len(rows), self.shape[-1] // GGML_QUANT_SIZES[self.kind][0], -1
        codes = halves[:, 0] | halves[:, 1] << 4
        return np.dstack([scales.reshape(blocks), codes.reshape(blocks)]).reshape(len(rows), -1)


@dataclass(frozen=True)
class Scaled(Stored):
    """A matrix or a stack of them, with one more scale for each, as NVFP4 has."""

    unscaled: Stored
    scales: Stored
    divides: bool

    @classmethod
    def of(cls, matrix: Stored, scales: Stored, divides: bool = False) -> "Scaled":
        return cls(matrix.path, matrix.offset, matrix.kind, matrix.shape, matrix, scales, divides)

    @property
    def size(self) -> int:
        return self.unscaled.size

    def read_bytes(self, rows: Indexes) -> Bytes:
        return self.unscaled.read_bytes(rows)

    def row_scales(self, rows: Indexes) -> Floats:
        """[rows, 1]"""
        scales: Floats = self.scales.read_all().reshape(-1, 1)[rows // self.shape[-2]]
        with np.errstate(all="ignore"):  # repacking refuses what is not finite
            return np.reciprocal(scales) if self.divides else scales

    def read(self, rows: Indexes) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            return super().read(rows) * self.row_scales(rows)


def with_gguf_scales(stored: Mapping[str, Stored], kept: Collection[str] = ()) -> dict[str, Stored]:
    """Joins each matrix of a GGUF file with its `.scale`. That of its input is of no use to us."""
    found = dict(stored)
    for name, matrix in stored.items():
        module, _, suffix = name.rpartition(".")
        # llama.cpp never scales the embedding.
        if suffix != "weight" or len(matrix.shape) < 2 or module == "token_embd":
            continue
        found.pop(f"{module}.input_scale", None)
        if f"{module}.scale" not in kept and (scales := found.pop(f"{module}.scale", None)):
            if scales.kind not in FLOAT_KINDS or not scales.has_shape(matrix.shape[:-2]):
                count = prod(matrix.shape[:-2])
                raise UserError(f"{module:.100}.scale is {scales.shape}, and not {count} floats")
            found[name] = Scaled.of(matrix, scales)
    return found

"""Matrices of integers with a scale for each group of a row: scale * (code - zero point)."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from spmd.errors import UserError
from spmd.io.sources.quantization_config import Scheme
from spmd.io.sources.stored import Stored
from spmd.kernels.format_registry import BF16_SCALES, FORMATS
from spmd.kernels.formats import BLOCK, Bytes, Codes, Floats, IntegerFormat, WeightFormat
from spmd.models.selections import Indexes

AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of 8 rows' nibbles in their word


class WholeTensors:
    """Keeps the tensors of the latest matrix, so that threads can share one reading of each.

    GPTQ and AWQ store a matrix transposed, and so each of its rows is spread over all the bytes.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read = lru_cache(4)(lambda each: each.read_bytes(np.arange(each.row_count)))

    def read(self, stored: Stored, dtype: str) -> NDArray[Any]:
        with self._lock:
            data: Bytes = self._read(stored)
        return data.view(dtype)


@dataclass(frozen=True)
class Grouped(Stored):
    """As compressed-tensors has it: signed bytes, or unsigned codes packed from the low bits up."""

    scheme: Scheme
    codes: Stored
    scales: Stored
    zero_points: Stored | None
    column_groups: Stored | None  # `g_idx`
    whole: WholeTensors

    @property
    def size(self) -> int:
        return self.codes.size

    @property
    def type_name(self) -> str:
        return f"INT{self.scheme.bits}"

    @property
    def bits(self) -> float:
        return self.scheme.bits

    def read(self, rows: Indexes) -> Floats:
        groups, zero_points = self._column_groups(), self._zero_points(rows)
        steps = self._codes(rows).astype(np.float32) - zero_points.take(groups, 1)
        with np.errstate(over="ignore", invalid="ignore"):  # repacking refuses what is not finite
            values: Floats = steps * self._scales(rows).take(groups, 1)
        return values

    def exact_format(self) -> WeightFormat | None:
        """Follows from the config and the types alone, so that a plan needs no weights."""
        scheme, group = self.scheme, self.scheme.block[1]
        if self.scales.kind == Kind.F32 or scheme.is_act_order or group % BLOCK:
            return None
        if scheme.bits == 8:  # a zero point of 8 bits fits in no factor
            if not scheme.is_symmetric:
                return None
            name = "q8_0"
        elif scheme.is_symmetric:
            name = "q4_0" if group % 128 else "q4_s_128"
        else:  # the scale as both super-scales, with the zero point as the minimum's factor
            name = "q4_k_32" if group % 128 else "q4_k_128"
        return BF16_SCALES[name] if self.scales.kind == Kind.BF16 else FORMATS[name]

    def read_codes(self, rows: Indexes, format: IntegerFormat) -> Codes:
        """`format` is the `exact_format`."""
        groups, codes = self._column_groups()[::BLOCK], self._codes(rows)
        scales, zero_points = self._scales(rows)[:, groups, None], self._zero_points(rows)
        if format.has_minimum:
            minimums = zero_points[:, groups].astype(np.int8)
            factors = np.stack([np.ones_like(minimums), minimums], -1)
            return Codes(codes, factors, scales[:, :: format.super_tiles].repeat(2, -1))
        if (zero_points != self._middle).any():
            raise UserError(f"{self.path} has zero points, but its config says it is symmetric")
        codes += np.uint8(format.zero - self._middle)
        if format.has_supers:
            return Codes(codes, np.ones(scales.shape, np.int8), scales[:, :: format.super_tiles])
        return Codes(codes, scales)

    @property
    def _middle(self) -> int:
        return 1 << (self.scheme.bits - 1)

    def _column_groups(self) -> Indexes:
        in_order = np.arange(self.shape[1]) // (self.scheme.block[1] or self.shape[1])
        if not self.column_groups:
            return in_order
        groups = self.whole.read(self.column_groups, "<i4").ravel().astype(np.int64)
        if not self.scheme.is_act_order and not np.array_equal(groups, in_order):
            raise UserError(f"{self.path} has a g_idx in act-order, but its config denies that")
        if groups.min() < 0 or groups.max() > in_order[-1]:
            raise UserError(f"{self.path} has a g_idx that names a group it does not have")
        return groups

    def _codes(self, rows: Indexes) -> Bytes:
        """[rows, columns], unsigned"""
        data = self.codes.read_bytes(rows)
        return data ^ np.uint8(0x80) if self.scheme.layout == "int8" else self._fields(data)

    def _scales(self, rows: Indexes) -> Floats:
        """[rows, groups]"""
        return self.scales.read(rows)

    def _zero_points(self, rows: Indexes) -> Bytes:
        """[rows, groups], counted like the codes"""
        if not self.zero_points:
            return np.full((len(rows), self.scales.shape[1]), self._middle, np.uint8)
        if self.scheme.layout == "int8":
            return self.zero_points.read_bytes(rows) ^ np.uint8(0x80)
        return self._of_rows(self.whole.read(self.zero_points, "<u4").T, rows)

    def _fields(self, data: Bytes) -> Bytes:
        bits = self.scheme.bits
        fields = [data >> shift & np.uint8(2**bits - 1) for shift in range(0, 8, bits)]
        return np.stack(fields, -1).reshape(len(data), -1)

    def _of_rows(self, words: NDArray[np.uint32], rows: Indexes) -> Bytes:
        """[rows, n], from [n, words] in which each word has a field for each of a few rows."""
        bits = self.scheme.bits
        word, place = np.divmod(rows, 32 // bits)
        shifts = (AWQ_PLACES[place] if self.scheme.layout == "awq" else place) * bits
        fields = words[:, word] >> shifts.astype(np.uint32) & np.uint32(2**bits - 1)
        return np.ascontiguousarray(fields.astype(np.uint8).T)


@dataclass(frozen=True)
class TransposedGrouped(Grouped):
    """As GPTQ and AWQ have it. GPTQ packs a word with neighbouring columns, and AWQ with rows."""

    def _codes(self, rows: Indexes) -> Bytes:
        words = self.whole.read(self.codes, "<u4")
        if self.scheme.layout == "awq":
            return self._of_rows(words, rows)
        return self._fields(np.ascontiguousarray(words[:, rows].T).view(np.uint8))

    def _scales(self, rows: Indexes) -> Floats:
        size = self.scales.size // self.scales.row_count // self.shape[0]
        scales = self.whole.read(self.scales, f"<u{size}")[:, rows].T
        return self.scales.decode(np.ascontiguousarray(scales).view(np.uint8))

    def _zero_points(self, rows: Indexes) -> Bytes:
        assert self.zero_points
        words = self.whole.read(self.zero_points, "<u4")
        if self.scheme.layout == "gptq":
            # Version 1 takes 1 from each. A zero borrows from the next field, so add to the word.
            words = words + np.uint32(0xFFFFFFFF // (2**self.scheme.bits - 1))
        return self._of_rows(words, rows)

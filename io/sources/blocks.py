"""GGUF's quantised blocks as codes and factors, which keep their exact values in our tiles."""

from collections.abc import Callable
from functools import partial

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from spmd.io.sources.stored import Selected
from spmd.kernels.formats import BLOCK, FORMATS, HALVED_SUPERS, Bytes, Codes, WeightFormat
from spmd.models.selections import Indexes


def exact_format(selected: Selected) -> WeightFormat | None:
    """The format that holds a matrix's values as they are stored, if there is one."""
    kind, columns = selected.stored.kind, selected.columns
    if not (usual := FORMATS.get(kind.name.lower())) or selected.convert:
        return None
    if kind not in READERS or columns is None:
        return usual
    for format in usual, HALVED_SUPERS.get(usual.name, usual):
        width = BLOCK * (format.super_tiles if format.super_bytes else 1)
        if _moves_whole_blocks(columns, width):
            return format
    return None


def read_codes(selected: Selected, rows: range, format: WeightFormat) -> Codes:
    """`format` is the matrix's `exact_format`."""
    kind, data = selected.stored.kind, selected.stored.read_bytes(selected.stored_rows(rows))
    codes, factors, supers = READERS[kind](data.reshape(-1, GGML_QUANT_SIZES[kind][1]))
    codes = codes.reshape(len(rows), -1)
    factors = factors.reshape(len(rows), codes.shape[1] // BLOCK, -1)
    if supers is not None:
        supers = supers.reshape(len(rows), -1, supers.shape[1])
    if (columns := selected.columns) is None:
        return Codes(codes, factors, supers)
    if supers is not None:  # each of our super-blocks lies within a stored one
        supers = supers.take(columns[:: BLOCK * format.super_tiles] // GGML_QUANT_SIZES[kind][0], 1)
    return Codes(codes.take(columns, 1), factors.take(columns[::BLOCK] // BLOCK, 1), supers)


def _moves_whole_blocks(columns: Indexes, width: int) -> bool:
    starts = columns[::width] // width * width
    return np.array_equal(columns, (starts[:, None] + np.arange(width)).ravel())


def _halves(data: Bytes) -> NDArray[np.float16]:
    return data.copy().view("<f2")


def _fields(data: Bytes, width: int, run: int) -> Bytes:
    """Each `run` bytes hold `run` values in their lowest bits, `run` more above them, and so on."""
    runs = data.reshape(len(data), -1, 1, run)
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return (runs >> shifts & np.uint8(2**width - 1)).reshape(len(data), -1)


def _small_block(blocks: Bytes, bits: int, has_minimum: bool) -> Codes:
    factors, codes = _halves(blocks[:, : 2 + 2 * has_minimum]), _fields(blocks[:, -16:], 4, 16)
    factors[:, 1:] *= -1  # these add their minimum
    if bits == 5:
        codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
    return Codes(codes, factors)


def _q8_0(blocks: Bytes) -> Codes:
    return Codes(blocks[:, 2:] ^ np.uint8(0x80), _halves(blocks[:, :2]))


def _k_block(blocks: Bytes, bits: int) -> Codes:
    # Eight 6-bit scales and minimums: the last four of each are spread over the spare bits.
    scales, minimums, rest = np.split(blocks[:, 4:16], 3, axis=1)
    scales = np.hstack([scales & 63, rest & 15 | scales >> 6 << 4])
    minimums = np.hstack([minimums & 63, rest >> 4 | minimums >> 6 << 4])
    codes = _fields(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4
    return Codes(codes, np.stack([scales, minimums], -1).astype(np.int8), _halves(blocks[:, :4]))


def _q6_k(blocks: Bytes) -> Codes:
    codes = _fields(blocks[:, :128], 4, 64)
    codes |= _fields(blocks[:, 128:192], 2, 32) << 4
    return Codes(codes, blocks[:, 192:208].view(np.int8), _halves(blocks[:, 208:]))


# Each of these has a tile format of the same name.
READERS: dict[Kind, Callable[[Bytes], Codes]] = {
    Kind.Q4_0: partial(_small_block, bits=4, has_minimum=False),
    Kind.Q4_1: partial(_small_block, bits=4, has_minimum=True),
    Kind.Q5_0: partial(_small_block, bits=5, has_minimum=False),
    Kind.Q5_1: partial(_small_block, bits=5, has_minimum=True),
    Kind.Q8_0: _q8_0,
    Kind.Q4_K: partial(_k_block, bits=4),
    Kind.Q5_K: partial(_k_block, bits=5),
    Kind.Q6_K: _q6_k,
}

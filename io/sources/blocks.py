"""GGUF's quantised blocks as codes and factors, which keep their exact values in our tiles."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from spmd.io.sources.stored import Selected
from spmd.kernels.format_registry import FORMATS, HALVED_SUPERS
from spmd.kernels.formats import BLOCK, Bytes, Codes, WeightFormat
from spmd.kernels.grid_formats import GridFormat, split_fields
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
    columns = np.arange(codes.shape[1]) if selected.columns is None else selected.columns
    if supers is not None:  # one stored super-scale serves the whole of each of our super-blocks
        stored = columns[:: BLOCK * format.super_tiles] // GGML_QUANT_SIZES[kind][0]
        supers = supers.reshape(len(rows), -1, supers.shape[1]).take(stored, 1)
    if selected.columns is None:
        return Codes(codes, factors, supers)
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


def _q2_k(blocks: Bytes) -> Codes:
    pairs = blocks[:, :16].reshape(-1, 2)  # of a tile
    factors = np.hstack([pairs & 15, pairs >> 4]).view(np.int8)
    return Codes(_fields(blocks[:, 16:80], 2, 32), factors, _halves(blocks[:, 80:]))


def _q3_k(blocks: Bytes) -> Codes:
    codes = _fields(blocks[:, 32:96], 2, 32)
    codes |= _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return Codes(codes, scales.view(np.int8) - 32, _halves(blocks[:, 108:]))


def _iq4_xs(blocks: Bytes) -> Codes:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return Codes(_fields(blocks[:, 8:], 4, 16), scales.view(np.int8) - 32, _halves(blocks[:, :2]))


def _mxfp4(blocks: Bytes) -> Codes:
    if (blocks[:, 0] == 0xFF).any():  # E8M0's NaN
        raise FloatingPointError
    return Codes(_fields(blocks[:, 1:], 4, 16), blocks[:, :1])


def _nvfp4(blocks: Bytes) -> Codes:
    """llama.cpp reads E4M3's NaN as zero, and passes over its sign."""
    scales = np.where(blocks[:, :4] == 0x7F, np.uint8(0), blocks[:, :4] & np.uint8(0x7F))
    return Codes(_fields(blocks[:, 4:], 4, 8), scales, np.ones((len(blocks), 1), np.float32))


# The grids. Their scales are odd numbers, of which the blocks keep the upper bits.


def _words(data: Bytes, dtype: str) -> NDArray[Any]:
    return np.ascontiguousarray(data).view(dtype)


def _with_parity(signs: NDArray[Any]) -> Bytes:
    """Of 8 signs, an even number are negative, so 7 are stored."""
    seven = signs.astype(np.uint8)
    seven |= np.bitwise_count(seven) << 7
    return seven


def _grid(
    name: str, indexes: NDArray[Any], signs: Bytes, scales: NDArray[Any], supers: Bytes
) -> Codes:
    """`signs` has a bit for each weight."""
    format = FORMATS[name]
    assert isinstance(format, GridFormat)
    return Codes(format.codes_of(indexes, signs), 2 * scales.astype(np.int8) + 1, _halves(supers))


def _iq2_xxs(blocks: Bytes) -> Codes:
    tiles = blocks[:, 2:].reshape(-1, 8)
    words = _words(tiles[:, 4:], "<u4")
    signs = _with_parity(split_fields(words, 7, 4))
    return _grid("iq2_xxs", tiles[:, :4], signs, words >> 28, blocks[:, :2])


def _iq2_xs(blocks: Bytes) -> Codes:
    words, scales = _words(blocks[:, 2:66], "<u2"), _fields(blocks[:, 66:], 4, 1)
    return _grid("iq2_xs", words & 511, _with_parity(words >> 9), scales, blocks[:, :2])


def _iq2_s(blocks: Bytes) -> Codes:
    indexes = blocks[:, 2:34] | _fields(blocks[:, 66:74], 2, 1).astype(np.uint16) << 8
    return _grid("iq2_s", indexes, blocks[:, 34:66], _fields(blocks[:, 74:], 4, 1), blocks[:, :2])


def _iq3_xxs(blocks: Bytes) -> Codes:
    words = _words(blocks[:, 66:], "<u4")
    signs = _with_parity(split_fields(words, 7, 4))
    return _grid("iq3_xxs", blocks[:, 2:66], signs, words >> 28, blocks[:, :2])


def _iq3_s(blocks: Bytes) -> Codes:
    indexes = blocks[:, 2:66] | _fields(blocks[:, 66:74], 1, 1).astype(np.uint16) << 8
    scales = _fields(blocks[:, 106:], 4, 1)
    return _grid("iq3_s", indexes, blocks[:, 74:106], scales, blocks[:, :2])


def _iq1_s(blocks: Bytes) -> Codes:
    words = _words(blocks[:, 34:], "<u2")
    indexes = blocks[:, 2:34] | split_fields(words, 3, 4).reshape(len(blocks), -1) << 8
    signs = (words >> 15).astype(np.uint8).repeat(4, axis=1) * np.uint8(0xFF)
    return _grid("iq1_s", indexes, signs, words >> 12 & 7, blocks[:, :2])


def _iq1_m(blocks: Bytes) -> Codes:
    high, words = _fields(blocks[:, 32:48], 4, 1), _words(blocks[:, 48:], "<u2")
    indexes = blocks[:, :32] | (high & 7).astype(np.uint16) << 8
    # The super-scale is spread over the top bits of the words of scales.
    supers = (words >> 12) @ np.array([1, 1 << 4, 1 << 8, 1 << 12], np.uint16)
    signs, scales = (high >> 3) * np.uint8(0xFF), split_fields(words, 3, 4)
    return _grid("iq1_m", indexes, signs, scales, _words(supers[:, None], "u1"))


# Each of these has a tile format of the same name.
READERS: dict[Kind, Callable[[Bytes], Codes]] = {
    Kind.Q4_0: partial(_small_block, bits=4, has_minimum=False),
    Kind.Q4_1: partial(_small_block, bits=4, has_minimum=True),
    Kind.Q5_0: partial(_small_block, bits=5, has_minimum=False),
    Kind.Q5_1: partial(_small_block, bits=5, has_minimum=True),
    Kind.Q8_0: _q8_0,
    Kind.Q2_K: _q2_k,
    Kind.Q3_K: _q3_k,
    Kind.Q4_K: partial(_k_block, bits=4),
    Kind.Q5_K: partial(_k_block, bits=5),
    Kind.Q6_K: _q6_k,
    Kind.IQ4_NL: partial(_small_block, bits=4, has_minimum=False),
    Kind.IQ4_XS: _iq4_xs,
    Kind.MXFP4: _mxfp4,
    Kind.NVFP4: _nvfp4,
    Kind.IQ3_S: _iq3_s,
    Kind.IQ3_XXS: _iq3_xxs,
    Kind.IQ2_S: _iq2_s,
    Kind.IQ2_XS: _iq2_xs,
    Kind.IQ2_XXS: _iq2_xxs,
    Kind.IQ1_M: _iq1_m,
    Kind.IQ1_S: _iq1_s,
}

import numpy as np

from spmd.kernels.format_registry import BF16_SCALES, FORMATS, HALVED_SUPERS
from spmd.kernels.formats import E4M3, E8M0, F16, INT8, UINT4, Codes
from spmd.kernels.grid_formats import GridFormat

# The variants differ from the usual formats in one or two constants, so a few stand for all.
VARIANTS = [*HALVED_SUPERS.values(), *BF16_SCALES.values(), FORMATS["q4_k_32"]]
TESTED_VARIANTS = "q4_k_128", "q4_k_32_bf16", "q4_0_bf16"
TESTED_FORMATS = {n: f for n, f in FORMATS.items() if f not in VARIANTS or n in TESTED_VARIANTS}


def random_codes(format, rows, columns, seed=0):
    """Any codes and factors that the format allows, sized so that a row's length is about 1."""
    rng, blocks = np.random.default_rng([seed, rows, columns]), columns // 32
    shape = rows, blocks, format.factor_count
    codes = rng.integers(0, 2**format.code_bits, (rows, columns), np.uint8)
    size = columns**-0.5 / (np.abs(format.table).max() if format.table else 2 ** (format.bits - 1))
    if format.factor_type == F16:
        return Codes(codes, format.from_stored(format.to_stored(rng.uniform(-1, 1, shape) * size)))
    if format.factor_type == E8M0:
        exponents = rng.integers(-3, 1, shape) + 128 + int(np.log2(size))
        return Codes(codes, exponents.astype(np.uint8))
    low, high = {INT8: (-128, 128), UINT4: (0, 16), E4M3: (0, 127)}[format.factor_type]
    factors = rng.integers(low, high, shape).astype(np.int8 if low else np.uint8)
    if isinstance(format, GridFormat):  # any bytes at all are a tile
        tiles = rng.integers(0, 256, (rows // 16, blocks * format.tile_bytes), np.uint8)
        codes, factors, _ = format.unpack(tiles)
    supers = rng.uniform(1, 2, (rows, -(-blocks // format.super_tiles), 1 + format.has_minimum))
    supers *= size / np.abs(format.factor_values(factors)).max()
    return Codes(codes, factors, format.from_stored(format.to_stored(supers)))

import numpy as np

from spmd.kernels.formats import FORMATS, HALVED_SUPERS, Codes

# Formats with halved super-blocks all differ from the usual ones in the same one constant.
TESTED_FORMATS = {
    n: f for n, f in FORMATS.items() if f not in HALVED_SUPERS.values() or n == "q4_k_128"
}


def random_codes(format, rows, columns, seed=0):
    """Any codes and factors that the format allows, sized so that a row's length is about 1."""
    rng, blocks = np.random.default_rng([seed, rows, columns]), columns // 32
    codes = rng.integers(0, 2**format.bits, (rows, columns), np.uint8)
    size = 2.0 ** (1 - format.bits) / columns**0.5
    factors = rng.uniform(-1, 1, (rows, blocks, format.scales + format.has_minimum))
    if not format.has_supers:
        return Codes(codes, (factors * size).astype(np.float16))
    supers = (
        rng.uniform(0.5, 1, (rows, -(-blocks // format.super_tiles), 1 + format.has_minimum))
        * size
        / 64
    )
    return Codes(codes, (factors * 128).astype(np.int8), supers.astype(np.float16))

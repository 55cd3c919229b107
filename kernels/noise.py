"""The noise of Gumbel-max sampling: a hash of the seed, the position and a token's id."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from spmd.kernels.formats import Floats

HASH_ROUNDS = (0x9E3779B1, 16), (0x85EBCA6B, 13), (0xC2B2AE35, 16)  # multipliers and shifts


def noise_salts(seed: int, position: int) -> NDArray[np.uint32]:
    key = xxhash.xxh3_128_digest(position.to_bytes(8, "little"), seed % 2**64)
    return np.frombuffer(key, np.uint32, len(HASH_ROUNDS))


def gumbel_noise(seed: int, position: int, ids: NDArray[np.intp]) -> Floats:
    """Returns the noise of each id. It works in place, since `ids` may be a whole vocabulary."""
    bits, spare = ids.astype(np.uint32), np.empty(len(ids), np.uint32)
    for salt, (multiplier, shift) in zip(noise_salts(seed, position), HASH_ROUNDS, strict=True):
        bits += salt
        bits *= multiplier
        bits ^= np.right_shift(bits, shift, out=spare)
    bits >>= 9
    noise = bits.view(np.int32).astype(np.float32)
    noise += 0.5
    noise *= 2**-23
    for _ in range(2):
        np.negative(np.log(noise, out=noise), out=noise)
    return noise

"""The KV cache, as [head, page]. A head's pages follow each other, as a long context reads them.

A page holds its keys transposed, so that both Q @ K.T and P @ V are matrix products. Its values
come next and then, if they are int8, the scales of the keys and of the values.

An f16 key or value is multiplied by 2 ** exponent, where the exponent is 0 unless it would overflow
f16. A layer's exponents lie apart from its pages, and are left alone until one of them is not 0.

Pages hold only finite numbers: a NaN is kept in the scale or the exponent. So a weight of zero is
enough to hide a position, whatever an earlier sequence left there.
"""

from typing import NamedTuple

from spmd.kernels.backend import PAGE
from spmd.kernels.cpu.abi import EXPONENTS_START
from spmd.kernels.cpu.native.tiles import float_bytes
from spmd.kernels.formats import INT8
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import Floats, inline
from spmd.kernels.runtime.native.memory import as_floats
from spmd.kernels.runtime.native.vector import load_signed_bytes, nan_unless_finite, power_of_two

NOT_FINITE = 128  # in place of an exponent


class Page(NamedTuple):
    keys: BytePtr  # [width, PAGE]
    values: BytePtr  # [PAGE, width]
    scales: FloatPtr  # [2, PAGE]


@inline
def page_at(cache: BytePtr, index: int, width: int, dtype: int) -> Page:
    side = PAGE * width * float_bytes(dtype)
    keys = cache + index * 2 * (side + 4 * PAGE * (dtype == INT8))
    return Page(keys, keys + side, as_floats(keys + 2 * side))


@inline
def exponents_at(exponents: BytePtr, index: int) -> BytePtr:
    """A page's exponents as [2, PAGE]: the keys', then the values'."""
    return exponents + EXPONENTS_START + index * 2 * PAGE


@inline
def load_scales(exponents: BytePtr) -> Floats:
    scales = power_of_two(load_signed_bytes(exponents))  # infinite for NOT_FINITE
    return scales + nan_unless_finite(scales)

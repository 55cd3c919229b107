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
from spmd.kernels.formats import INT8, LANES
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import Floats, inline
from spmd.kernels.runtime.native.memory import as_floats, as_halves
from spmd.kernels.runtime.native.transpose import transpose_block, transpose_half_block
from spmd.kernels.runtime.native.vector import load_signed_bytes, nan_unless_finite, power_of_two

NOT_FINITE = 128  # in place of an exponent


class Page(NamedTuple):
    keys: BytePtr  # [width, PAGE]
    values: BytePtr  # [PAGE, value width]
    scales: FloatPtr  # [2, PAGE]


@inline
def page_at(cache: BytePtr, index: int, width: int, value_width: int, dtype: int) -> Page:
    values, scales = (
        PAGE * width * float_bytes(dtype),
        PAGE * (width + value_width) * float_bytes(dtype),
    )
    keys = cache + index * (scales + 8 * PAGE * (dtype == INT8))
    return Page(keys, keys + values, as_floats(keys + scales))


@inline
def exponents_at(exponents: BytePtr, index: int) -> BytePtr:
    """A page's exponents as [2, PAGE]: the keys', then the values'."""
    return exponents + EXPONENTS_START + index * 2 * PAGE


@inline
def load_scales(exponents: BytePtr) -> Floats:
    scales = power_of_two(load_signed_bytes(exponents))  # infinite for NOT_FINITE
    return scales + nan_unless_finite(scales)


@inline
def transpose(values: BytePtr, out: BytePtr, width: int, dtype: int) -> None:
    """Lays a page's values out as its keys are."""
    size = float_bytes(dtype)
    for column in range(0, width, LANES):
        for place in range(0, PAGE, LANES):
            block, to = (
                values + (place * width + column) * size,
                out + (column * PAGE + place) * size,
            )
            if dtype == INT8:
                transpose_block(block, width, to, PAGE)
            else:
                transpose_half_block(as_halves(block), width, as_halves(to), PAGE)

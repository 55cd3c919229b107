"""The KV cache, as [head, page]. A head's pages follow each other, as a long context reads them.

A page holds its keys transposed, so that both scoring and mixing are matrix products. Its values
come next and then, if they are bytes, the scales of the keys and of the values.
"""

from typing import NamedTuple

from spmd.kernels.backend import PAGE
from spmd.kernels.cpu.abi import BYTE, BytePtr, FloatPtr
from spmd.kernels.cpu.native.language import inline
from spmd.kernels.cpu.native.memory import as_floats
from spmd.kernels.cpu.native.tiles import float_bytes


class Page(NamedTuple):
    keys: BytePtr  # [width, PAGE]
    values: BytePtr  # [PAGE, width]
    scales: FloatPtr  # [2, PAGE]


@inline
def page_at(cache: BytePtr, index: int, width: int, kind: int) -> Page:
    side = PAGE * width * float_bytes(kind)
    keys = cache + index * 2 * (side + 4 * PAGE * (kind == BYTE))
    return Page(keys, keys + side, as_floats(keys + 2 * side))

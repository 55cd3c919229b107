"""Cutting a model into the stages of a pipeline."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.io.model_file import Header
from spmd.io.parts import Part
from spmd.io.spec import Attention, Mixture
from spmd.io.tensors import block_tensors, embedding
from spmd.kernels.ops import Cache


class Loads(NamedTuple):
    """Bytes for each block, with the context full."""

    held: NDArray[np.float64]
    read: NDArray[np.float64]  # for a token, and so a measure of its time


def block_loads(header: Header, context: int) -> Loads:
    spec = header.spec
    held, read = np.zeros((2, spec.blocks))
    for block in range(spec.blocks):
        half = spec.half(block)
        active = half.active if isinstance(half, Mixture) else 1
        for tensor in block_tensors(spec, block):
            size = Part(tensor).size(header)
            held[block] += size
            read[block] += size * min(active / tensor.experts, 1)
        if isinstance(half, Attention):
            per_token = Cache(0, half.kv_heads, spec.head_width).bytes_per_token
            held[block] += per_token * context
            read[block] += per_token * min(context, half.window or context)
    table = Part(embedding(spec)).size(header)
    held[0] += table
    held[-1] += table * spec.tied
    read[-1] += table * spec.tied
    return Loads(held, read)


def cut_stages(loads: Loads, shares: Sequence[float]) -> list[range]:
    """Gives each stage a block at least, and as nearly as can be its share of bytes and of time."""
    sums = [np.cumsum([0, *each]) / each.sum() for each in loads]
    spans = np.maximum(*(each - each[:, None] for each in sums))  # [first, one past the last]
    is_empty = np.tri(len(spans), dtype=bool)
    best, choices = np.where(np.arange(len(spans)) == 0, 0, np.inf), []
    for share in shares:
        # A high power minimises the worst stage first, and then evens out the others.
        totals = best[:, None] + np.where(is_empty, np.inf, (spans * sum(shares) / share) ** 16)
        choices.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    stages, stop = [], len(spans) - 1
    for starts in reversed(choices):
        stages.append(range(int(starts[stop]), stop))
        stop = stages[-1].start
    return stages[::-1]

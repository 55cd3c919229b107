"""Cutting a model into the stages of a pipeline."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.planner.experts import ExpertShape

POWER = 16  # of a stage's load, in the sum that is minimised
TIME_SLACK = 1.05  # times are known less well than bytes
MERGE_BYTES = 800  # for each of a tokenizer's merges


class SublayerBytes(NamedTuple):
    """Bytes for each sublayer, with the context full."""

    held: NDArray[np.float64]
    read: NDArray[np.float64]  # for a token, and so a measure of its time
    tied_embedding_bytes: float = 0  # of a tied embedding, which both ends of a pipeline hold
    expert_shapes: frozenset[ExpertShape] = frozenset()
    uncut: tuple[int, ...] = ()  # the sublayers that cannot start a stage

    def with_draft(self, draft_bytes: float) -> "SublayerBytes":
        """The first stage has the leader, which also holds and runs any draft model."""
        more = draft_bytes * (np.arange(len(self.held)) == 0)
        return self._replace(held=self.held + more, read=self.read + more)


def tokenizer_bytes(vocabulary: int) -> int:
    """Estimates a tokenizer's memory from its size, which tells how many merges it has."""
    # SentencePiece, Llama 3 and Tekken have two merges for each token, and others one.
    has_two = vocabulary <= 32768 or 128_000 <= vocabulary <= 131_072
    return MERGE_BYTES * vocabulary * (2 if has_two else 1)


def cut_stages(loads: SublayerBytes, shares: Sequence[float]) -> list[range]:
    """Returns each stage's sublayers: at least one, and close to its share of bytes and of time."""
    if len(shares) == 1:
        return [range(len(loads.held))]
    held, read = (np.cumsum([0, *each]) / each.sum() for each in (loads.held, loads.read))
    # [first sublayer, one past the last]
    spans = np.maximum(held - held[:, None], (read - read[:, None]) / TIME_SLACK)
    # A high power minimises the worst stage first, and then evens out the others.
    costs = np.where(np.tri(len(spans), dtype=bool), np.inf, spans**POWER)
    costs[list(loads.uncut)] = np.inf
    best, choices = np.where(np.arange(len(spans)) == 0, 0, np.inf), []
    for share in shares:
        totals = best[:, None] + costs * min(sum(shares) / share, 1e9) ** POWER
        choices.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    stages, stop = [], len(spans) - 1
    for starts in reversed(choices):
        stages.append(range(int(starts[stop]), stop))
        stop = stages[-1].start
    return stages[::-1]

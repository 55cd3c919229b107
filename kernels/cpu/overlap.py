"""Hiding transfers behind arithmetic: a step is cut into two halves, which take turns."""

from collections.abc import Iterator, Sequence

from spmd.kernels.backend import Segment
from spmd.kernels.runtime.calls import Planned


def halves(batch: Sequence[Segment]) -> tuple[list[Segment], list[Segment]]:
    """The first is no shorter than the second."""
    left = -(-sum(len(segment.tokens) for segment in batch) // 2)
    first, second = [], []
    for tokens, start, tables, outputs in batch:
        head, tail = tokens[:left], tokens[left:]
        if len(head):
            first.append(Segment(head, start, tables, max(outputs - len(tail), 0)))
        if len(tail):
            second.append(Segment(tail, start + len(head), tables, min(outputs, len(tail))))
        left -= len(head)
    return first, second


def interleave(first: Sequence[Planned], second: Sequence[Planned]) -> Iterator[Planned]:
    """A half runs until it starts a transfer. The other then runs, and keeps the transfer moving.

    The first half stays ahead, so its keys and values are cached before the second needs them.
    """
    poll = None
    for stretches in zip(_stretches(first), _stretches(second), strict=True):
        for stretch in stretches:
            for call in stretch:
                yield call
                if poll:
                    yield poll._replace(overlaps=call.overlaps)
            poll = stretch[-1].poll


def _stretches(calls: Sequence[Planned]) -> list[Sequence[Planned]]:
    ends = [n + 1 for n, call in enumerate(calls) if call.poll]
    return [calls[start:stop] for start, stop in zip([0, *ends], [*ends, len(calls)], strict=True)]

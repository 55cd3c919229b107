"""Overlapping communication with compute, by running a step as two micro-batches."""

from collections.abc import Iterator, Sequence

from spmd.kernels.backend import Segment
from spmd.kernels.calls import PlannedCall


def split_batch(batch: Sequence[Segment]) -> tuple[list[Segment], list[Segment]]:
    """Returns two micro-batches of about equal rows. The first is no shorter than the second."""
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


def interleave(
    first: Sequence[PlannedCall], second: Sequence[PlannedCall]
) -> Iterator[PlannedCall]:
    """Yields both micro-batches' calls, switching between them whenever one starts a transfer.

    The one that computes polls the other's transfer after each call. The first stays ahead, so
    its keys and values are cached before the second needs them.
    """
    poll = None
    for phases in zip(_phases(first), _phases(second), strict=True):
        for phase in phases:
            for call in phase:
                yield call
                if poll:
                    yield poll._replace(overlaps=call.overlaps)
            poll = phase[-1].poll


def _phases(calls: Sequence[PlannedCall]) -> list[Sequence[PlannedCall]]:
    """Returns the calls, cut after each one that starts a transfer."""
    ends = [n + 1 for n, call in enumerate(calls) if call.poll]
    return [calls[start:stop] for start, stop in zip([0, *ends], [*ends, len(calls)], strict=True)]

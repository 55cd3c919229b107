"""Overlapping communication with compute, by running a step as two micro-batches."""

from collections.abc import Iterator, Sequence

from spmd.kernels.backend import Segment
from spmd.kernels.calls import PlannedCall


def split_batch(batch: Sequence[Segment]) -> tuple[list[Segment], list[Segment]]:
    """Returns two micro-batches of about equal rows. The first is no shorter than the second.

    A recurrent state cannot pass draft rows on, so its segment stays whole if it has any. That
    may leave the second micro-batch empty.
    """
    left = -(-sum(len(segment.tokens) for segment in batch) // 2)
    first, second = list[Segment](), list[Segment]()
    for segment in batch:
        if left <= 0:
            second.append(segment)
        elif left >= len(segment.tokens) or (segment.state and segment.drafts):
            first.append(segment)
        else:
            head, tail = _cut(segment, left)
            first.append(head)
            second.append(tail)
        left -= len(segment.tokens)
    return first, second


def _cut(segment: Segment, rows: int) -> tuple[Segment, Segment]:
    tokens, start, tables, outputs, _, state = segment
    rest = len(tokens) - rows
    carried = state and state._replace(source=None, accepted=0)
    return (
        Segment(tokens[:rows], start, tables, max(outputs - rest, 0), 0, state),
        Segment(tokens[rows:], start + rows, tables, min(outputs, rest), 0, carried),
    )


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
                    yield poll
            poll = phase[-1].poll


def _phases(calls: Sequence[PlannedCall]) -> list[Sequence[PlannedCall]]:
    """Returns the calls, cut after each one that starts a transfer."""
    ends = [n + 1 for n, call in enumerate(calls) if call.poll]
    return [calls[start:stop] for start, stop in zip([0, *ends], [*ends, len(calls)], strict=True)]

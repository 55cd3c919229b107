"""Answering questions about logits, among the ranks that hold them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spmd.distributed.mailbox import Mailbox, Topic
from spmd.kernels.backend import Candidates, TopKFilter
from spmd.kernels.formats import Floats
from spmd.parallel.shard import Shard
from spmd.sampling.logits_requests import LogitsRequest, Scales


class DistributedSampler:
    def __init__(self, mailbox: Mailbox, shard: Shard) -> None:
        axis = shard.header.layouts[shard.header.spec.lm_head.role].rows
        self._first_id = shard.units(axis).start * axis.unit
        self._unpadded = max(axis.size - self._first_id, 0)
        self._mailbox, self._is_chair = mailbox, shard.member == 0
        self._chair, *self._others = shard.stage.ranks

    def top_k_filters(self, questions: Sequence[LogitsRequest]) -> list[TopKFilter]:
        """For all of them, or else for none."""
        top_k_filters = [
            top_k_filter
            for each in questions
            if (top_k_filter := each.top_k_filter(self._first_id))
        ]
        return top_k_filters if len(top_k_filters) == len(questions) else []

    def answer(
        self, questions: Sequence[LogitsRequest], found: Floats | list[Candidates]
    ) -> list[Any] | None:
        """All ranks of the last stage call this together, and the first gets the answers.

        A row whose logits are not finite has None for an answer.
        """
        if isinstance(found, list):
            own = found
        else:
            rows = found[:, : self._unpadded]
            own = [q.shortlist(row, self._first_id) for q, row in zip(questions, rows, strict=True)]
        as_bytes = [(ids.tobytes(), values.tobytes()) for ids, values in own]
        packed = self._gather(as_bytes, list[tuple[bytes, bytes]])
        joined = list(map(_join, zip(*packed, strict=True)))
        masses = [None] * len(questions)
        if any(question.weighs for question in questions):
            masses = self._weigh(self._agree_on_scales(questions, joined), rows)
        if not self._is_chair:
            return None
        return [c and q.answer(c, m) for q, c, m in zip(questions, joined, masses, strict=True)]

    def _agree_on_scales(
        self, questions: Sequence[LogitsRequest], joined: list[Candidates | None]
    ) -> list[Scales | None]:
        if not self._is_chair:
            return self._mailbox.take(self._chair, Topic.READOUT, list[Scales | None])
        scales = [
            q.scales(c) if c and q.weighs else None for q, c in zip(questions, joined, strict=True)
        ]
        self._mailbox.post(self._others, Topic.READOUT, scales)
        return scales

    def _weigh(self, scales: list[Scales | None], rows: Floats) -> list[Any]:
        if not any(scales):
            return scales
        own = [each and each.weigh(row).tolist() for each, row in zip(scales, rows, strict=True)]
        everyone = self._gather(own, list[list[list[int]] | None])
        return [parts[0] and np.sum(parts, axis=0) for parts in zip(*everyone, strict=True)]

    def _gather(self, own: list[Any], kind: Any) -> list[list[Any]]:
        """On the chair, every rank's value."""
        if self._is_chair:
            return [own, *(self._mailbox.take(rank, Topic.READOUT, kind) for rank in self._others)]
        self._mailbox.post([self._chair], Topic.READOUT, own)
        return []


def _join(shortlists: Sequence[tuple[bytes, bytes]]) -> Candidates | None:
    ids, logits = map(b"".join, zip(*shortlists, strict=True))
    joined = Candidates(np.frombuffer(ids, np.intp), np.frombuffer(logits, np.float32))
    return joined if np.isfinite(joined.logits.max()) else None

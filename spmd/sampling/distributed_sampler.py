"""Runs the steps of logits_requests.py across the ranks of the last pipeline stage.

Each of them holds a slice of the vocabulary. The first is the sampling rank, which gathers the
others' candidates and computes the results.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spmd.distributed.mailbox import Mailbox, Topic
from spmd.kernels.backend import Candidates, TopKFilter
from spmd.kernels.formats import Floats
from spmd.parallel.shard import Shard
from spmd.sampling.logits_requests import LogitsRequest, MassQuery


class DistributedSampler:
    def __init__(self, mailbox: Mailbox, shard: Shard) -> None:
        axis = shard.header.layouts[shard.header.spec.lm_head.role].rows
        self._first_id = shard.units(axis).start * axis.unit
        self._valid_columns = max(axis.size - self._first_id, 0)
        self._mailbox, self._is_sampling_rank = mailbox, shard.member == 0
        self._sampling_rank, *self._others = shard.stage.ranks

    def top_k_filters(self, requests: Sequence[LogitsRequest]) -> list[TopKFilter]:
        """Returns a device-side filter for each request, or none if any needs its whole row."""
        filters = [found for each in requests if (found := each.top_k_filter(self._first_id))]
        return filters if len(filters) == len(requests) else []

    def result(
        self, requests: Sequence[LogitsRequest], output: Floats | list[Candidates]
    ) -> list[Any] | None:
        """Returns each request's result on the sampling rank, and None on the other ranks.

        All ranks of the last stage call this together. `output` is this rank's logits, or its
        candidates if the device has filtered them. A row that is not finite has the result None.
        """
        if isinstance(output, list):
            local = output
        else:
            rows = output[:, : self._valid_columns]
            local = [
                request.shortlist(row, self._first_id)
                for request, row in zip(requests, rows, strict=True)
            ]
        as_bytes = [(ids.tobytes(), values.tobytes()) for ids, values in local]
        packed = self._gather(as_bytes, list[tuple[bytes, bytes]])
        merged = list(map(_merge, zip(*packed, strict=True)))
        masses = [None] * len(requests)
        if any(request.needs_masses for request in requests):
            masses = self._sum_masses(self._broadcast_queries(requests, merged), rows)
        if not self._is_sampling_rank:
            return None
        return [
            request.result(candidates, mass) if candidates else None
            for request, candidates, mass in zip(requests, merged, masses, strict=True)
        ]

    def _broadcast_queries(
        self, requests: Sequence[LogitsRequest], merged: list[Candidates | None]
    ) -> list[MassQuery | None]:
        if not self._is_sampling_rank:
            return self._mailbox.take(self._sampling_rank, Topic.SAMPLING, list[MassQuery | None])
        queries = [
            request.mass_query(candidates) if candidates and request.needs_masses else None
            for request, candidates in zip(requests, merged, strict=True)
        ]
        self._mailbox.post(self._others, Topic.SAMPLING, queries)
        return queries

    def _sum_masses(self, queries: list[MassQuery | None], rows: Floats) -> list[Any]:
        """Returns each query's masses, summed over all ranks, on the sampling rank."""
        if not any(queries):
            return queries
        local = [
            each and each.masses(row).tolist() for each, row in zip(queries, rows, strict=True)
        ]
        everyone = self._gather(local, list[list[list[int]] | None])
        return [parts[0] and np.sum(parts, axis=0) for parts in zip(*everyone, strict=True)]

    def _gather(self, local: list[Any], kind: Any) -> list[list[Any]]:
        """Returns every rank's value on the sampling rank, and an empty list on the others."""
        if self._is_sampling_rank:
            received = [self._mailbox.take(rank, Topic.SAMPLING, kind) for rank in self._others]
            return [local, *received]
        self._mailbox.post([self._sampling_rank], Topic.SAMPLING, local)
        return []


def _merge(shortlists: Sequence[tuple[bytes, bytes]]) -> Candidates | None:
    """Joins the ranks' candidates for one row. Returns None if its largest logit is not finite."""
    ids, logits = map(b"".join, zip(*shortlists, strict=True))
    merged = Candidates(np.frombuffer(ids, np.intp), np.frombuffer(logits, np.float32))
    return merged if np.isfinite(merged.logits.max()) else None

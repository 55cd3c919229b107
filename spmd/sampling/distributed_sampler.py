"""Runs the steps of logits_requests.py across the ranks of the last pipeline stage.

Each of them holds a slice of the vocabulary. The first is the sampling rank, which gathers the
others' candidates along a tree and computes the results.
"""

from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from spmd.distributed.mailbox import Mailbox, Topic
from spmd.distributed.tree import TreeNode
from spmd.kernels.backend import Candidates, TopKFilter
from spmd.kernels.formats import Floats
from spmd.parallel.shard import Shard
from spmd.sampling.logits_requests import LogitsRequest, MassQuery


class DistributedSampler:
    def __init__(self, mailbox: Mailbox, shard: Shard) -> None:
        axis = shard.header.layouts[shard.header.spec.lm_head.role].rows
        self._first_id = shard.units(axis).start * axis.unit
        self._valid_columns = max(axis.size - self._first_id, 0)
        self._mailbox = mailbox
        node = TreeNode.of(shard.rank, shard.stage.ranks)
        self._parent, self._children = node.parent, node.children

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
        packed = self._reduce(as_bytes, list[tuple[bytes, bytes]], _join)
        merged = list(starmap(_unpack, packed))
        masses = [None] * len(requests)
        if any(request.needs_masses for request in requests):
            masses = self._sum_masses(self._broadcast_queries(requests, merged), rows)
        if self._parent is not None:
            return None
        return [
            request.result(candidates, mass) if candidates else None
            for request, candidates, mass in zip(requests, merged, masses, strict=True)
        ]

    def _broadcast_queries(
        self, requests: Sequence[LogitsRequest], merged: list[Candidates | None]
    ) -> list[MassQuery | None]:
        if self._parent is None:
            queries = [
                request.mass_query(candidates) if candidates and request.needs_masses else None
                for request, candidates in zip(requests, merged, strict=True)
            ]
        else:
            queries = self._mailbox.take(self._parent, Topic.SAMPLING, list[MassQuery | None])
        self._mailbox.post(self._children, Topic.SAMPLING, queries)
        return queries

    def _sum_masses(self, queries: list[MassQuery | None], rows: Floats) -> list[Any]:
        """Returns each query's masses, summed over all ranks, on the sampling rank."""
        if not any(queries):
            return queries
        local = [
            each and each.masses(row).tolist() for each, row in zip(queries, rows, strict=True)
        ]
        sums = self._reduce(local, list[list[list[int]] | None], _add)
        return [each and np.array(each) for each in sums]

    def _reduce(self, local: list[Any], kind: Any, combine: Callable[..., Any]) -> list[Any]:
        """Combines each row's values in rank order. Other ranks than the first get no rows."""
        received = [self._mailbox.take(rank, Topic.SAMPLING, kind) for rank in self._children]
        combined = list(map(combine, local, *received)) if received else local
        if self._parent is None:
            return combined
        self._mailbox.post([self._parent], Topic.SAMPLING, combined)
        return []


def _join(*shortlists: tuple[bytes, bytes]) -> tuple[bytes, bytes]:
    ids, logits = map(b"".join, zip(*shortlists, strict=True))
    return ids, logits


def _add(*masses: Any) -> Any:
    """A row without a query has None on every rank."""
    return masses[0] and np.sum(masses, axis=0).tolist()


def _unpack(ids: bytes, logits: bytes) -> Candidates | None:
    """Returns a row's candidates, or None if its largest logit is not finite."""
    merged = Candidates(np.frombuffer(ids, np.intp), np.frombuffer(logits, np.float32))
    return merged if np.isfinite(merged.logits.max()) else None

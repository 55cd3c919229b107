"""One rank's share of an MTP head, which follows the target model's steps and drafts from them.

The head must cache keys and values for every row that the target runs. Those rows are queued, and
run with the next draft, or else a page at a time: a step without drafts adds next to no syncs.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from spmd.comm.communicator import MpiCommunicator
from spmd.executor.mtp_inputs import HeadRows, HiddenStates, count_rows
from spmd.kernels import ops
from spmd.kernels.backend import PAGE, Candidates, Executable, Segment, Timeline
from spmd.kernels.formats import Floats
from spmd.models.layers.mtp import previous_hidden
from spmd.parallel.plan import STEP_ROWS
from spmd.sampling.distributed_sampler import DistributedSampler
from spmd.sampling.draft_request import DraftRequest

type Record = Callable[[Sequence[Segment], Timeline, int], None]  # takes a run, and when it started


class DraftStep(Struct, array_like=True, tag=True):
    """Asks for one more draft token for each sequence. A segment has the token before it."""

    batch: Sequence[Segment]  # with the head's page table alone
    slots: Sequence[int]
    logits_requests: Sequence[DraftRequest]
    is_reduced: bool  # whether to draft from the reduced vocabulary


class VocabularySlice(NamedTuple):
    """Consecutive rows of the LM head. They are bound apart, so that a draft can choose some."""

    executable: Executable
    hidden: ops.Buffer
    first_id: int

    def shortlists(self, hidden: Floats, requests: Sequence[DraftRequest]) -> list[Candidates]:
        self.executable.write(self.hidden, hidden)
        batch = [Segment([0], 0, [[0]])] * len(requests)  # which only gives the number of rows
        filters = [found for each in requests if (found := each.top_k_filter(self.first_id))]
        if len(filters) == len(requests):
            output = self.executable.run_filtered(batch, filters)
        else:
            output = self.executable.run(batch)
        if isinstance(output, list):
            return output
        pairs = zip(requests, output, strict=True)
        return [request.shortlist(row, self.first_id) for request, row in pairs]


class BoundHead(NamedTuple):
    layer: Executable  # all of the head but the LM head. Its result is its own hidden state.
    full: list[VocabularySlice]
    reduced: list[VocabularySlice]
    communicator: MpiCommunicator | None
    sampler: DistributedSampler
    states: HiddenStates
    target_hidden: ops.Buffer  # where the target model leaves its final hidden states
    cache_group: int  # of the target's, whose pages it uses

    @property
    def executables(self) -> list[Executable]:
        return [self.layer, *(each.executable for each in self.full + self.reduced)]


class MtpWorker:
    def __init__(self, head: BoundHead, target: Executable, record: Record) -> None:
        self.head, self._states, self._target, self._record = head, head.states, target, record
        self._queued: dict[int, HeadRows] = {}  # by slot

    def follow(self, batch: Sequence[Segment], slots: Sequence[int]) -> None:
        """Takes in the step that the target model has just run."""
        hidden, rows = self._target.read(self.head.target_hidden), {}
        for (tokens, start, tables, *_), slot in zip(batch, slots, strict=True):
            segment = Segment(tokens, start, [tables[self.head.cache_group]], 0)
            own, hidden = hidden[: len(tokens)], hidden[len(tokens) :]
            first = self._states.before(segment, slot)
            rows[slot] = HeadRows(segment, np.vstack([first, own[:-1]]))
            self._states.keep(segment, slot, own)
        self._queue(rows)
        if count_rows(self._queued.values()) > PAGE:  # they would delay the next draft
            self._run_queued()

    def draft(self, step: DraftStep) -> list[Any] | None:
        """Returns a sample for each sequence on the sampling rank, and None on the others."""
        batch = dict(zip(step.slots, step.batch, strict=True))
        self._queue({n: HeadRows(s, self._states.before(s, n)[None]) for n, s in batch.items()})
        hidden, requests = self._run_queued(), step.logits_requests
        # The head's own hidden state stands in for the target's, until that has run the row.
        for (slot, segment), row in zip(batch.items(), hidden, strict=True):
            self._states.keep(segment, slot, row[None])
        found = [[Candidates(np.arange(0), np.zeros(0, np.float32))] * len(requests)]
        for piece in self.head.reduced if step.is_reduced else self.head.full:
            started = time.monotonic_ns()
            found.append(piece.shortlists(hidden, requests))
            self._record(step.batch, piece.executable.timeline, started)
        return self.head.sampler.result(requests, list(map(_join, *found)))

    def _queue(self, rows: dict[int, HeadRows]) -> None:
        """They go last, in their own order."""
        is_full = count_rows([*self._queued.values(), *rows.values()]) > STEP_ROWS
        if self._queued and (is_full or any(each.enters_a_page for each in rows.values())):
            self._run_queued()
        for slot, new in rows.items():
            earlier = self._queued.pop(slot, None)
            self._queued[slot] = earlier.followed_by(new) if earlier else new

    def _run_queued(self) -> Floats:
        started, queued, self._queued = time.monotonic_ns(), self._queued.values(), {}
        batch, layer = [each.segment for each in queued], self.head.layer
        inputs = np.concatenate([each.previous_hidden for each in queued])
        layer.write(previous_hidden(inputs.shape[1]), inputs)
        hidden = layer.run(batch)
        self._record(batch, layer.timeline, started)
        return hidden


def _join(*shortlists: Candidates) -> Candidates:
    return Candidates(*map(np.concatenate, zip(*shortlists, strict=True)))

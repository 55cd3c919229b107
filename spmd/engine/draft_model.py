"""A small model that drafts tokens for the target model. It runs on one rank, and sends nothing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from spmd.engine.kv_cache_manager import KVCacheManager
from spmd.engine.request import Request
from spmd.engine.sequence import Sequence
from spmd.kernels.backend import Segment
from spmd.kernels.formats import Floats
from spmd.parallel.plan import STEP_ROWS
from spmd.sampling.draft_request import DraftRequest


@dataclass(eq=False)
class _DraftSequence(Sequence):
    """A request in the draft model's cache. It has the request's own list of tokens."""

    drafted: list[int] = field(default_factory=list)  # in the cache after the computed tokens


class DraftModel:
    """It has a KV cache of its own, and computes a request's prompt when it first drafts for it."""

    def __init__(
        self, run: Callable[[list[Segment]], Floats], vocabulary: int, cache: KVCacheManager
    ) -> None:
        self._run, self._vocabulary, self._cache = run, vocabulary, cache
        self._sequences: dict[Request, _DraftSequence] = {}

    def propose(
        self, drafts: Mapping[Request, list[int]]
    ) -> tuple[dict[Request, tuple[int, float]], int]:
        """Returns the token after each request's draft with its probability, and the rows run.

        A request is left out if the cache has no room for it.
        """
        for request in [each for each in self._sequences if not each.is_running]:
            self._cache.free(self._sequences.pop(request))
        batch, rows = dict[Request, Segment](), 0
        for request, draft in drafts.items():
            if not (sequence := self._sequence_of(request)):
                continue
            start = self._keep_accepted(sequence, draft)
            if segment := self._catch_up(sequence, draft, start, STEP_ROWS // len(drafts)):
                batch[request] = segment
                rows += len(request.tokens) + len(draft) - start
            else:
                self._cache.free(self._sequences.pop(request))
        if not batch:
            return {}, 0
        logits, proposals = self._run(list(batch.values()))[:, : self._vocabulary], {}
        for request, row in zip(batch, logits, strict=True):
            sequence = self._sequences[request]
            self._cache.advance(sequence, sequence.uncomputed)
            sequence.drafted = list(drafts[request])
            proposals[request] = _sample(request, drafts[request], row)
        return proposals, rows

    def _sequence_of(self, request: Request) -> _DraftSequence | None:
        if request not in self._sequences:
            sequence = _DraftSequence(request.tokens, salt=request.salt, hashes=request.hashes)
            if self._cache.admit(sequence, keep_free=len(self._sequences)):
                self._sequences[request] = sequence
        return self._sequences.get(request)

    def _keep_accepted(self, sequence: _DraftSequence, draft: list[int]) -> int:
        """Returns the first position to run: cached draft tokens that still hold are skipped."""
        wanted = (sequence.tokens[sequence.computed :] + draft)[:-1]  # the last one gives logits
        matches = [a == b for a, b in zip(sequence.drafted, wanted, strict=False)]
        kept = [*matches, False].index(False)
        start = sequence.computed + kept
        self._cache.advance(sequence, min(kept, sequence.uncomputed))
        # A recurrent state has not seen the draft tokens that may yet be rejected.
        if sequence.state:
            return sequence.computed
        return min(start, len(sequence.tokens) + len(draft) - 1)  # it may be asked a second time

    def _catch_up(
        self, sequence: _DraftSequence, draft: list[int], start: int, max_rows: int
    ) -> Segment | None:
        """Runs all but the last `max_rows` tokens. Returns the rest, or None if pages run out."""
        tokens, end = sequence.tokens, len(sequence.tokens) + len(draft)
        max_rows = max(max_rows, len(draft))
        while start < end - max_rows:
            stop = self._cache.allocate_slots(sequence, min(start + STEP_ROWS, end - max_rows))
            if stop == start:
                return None
            state = self._cache.state_slots(sequence, stop)
            self._run([Segment(tokens[start:stop], start, sequence.page_tables(), 0, 0, state)])
            self._cache.advance(sequence, stop - start)
            start = stop
        if self._cache.allocate_slots(sequence, end) < end:
            return None
        drafted = draft[max(start - len(tokens), 0) :]
        tables, state = sequence.page_tables(), self._cache.state_slots(sequence, len(tokens))
        return Segment(tokens[start:] + drafted, start, tables, 1, len(drafted), state)


def _sample(request: Request, draft: list[int], logits: Floats) -> tuple[int, float]:
    """Returns a token and its probability, which is exact here since the row is whole."""
    sampling = DraftRequest.like(request.sample_request(draft))
    if not np.isfinite(logits.max()):
        return 0, 0.0
    shortlist = sampling.shortlist(logits, 0)
    token = sampling.result(shortlist, None).token
    weights = np.exp(logits - logits.max())
    return token, float(weights[token] / weights.sum())

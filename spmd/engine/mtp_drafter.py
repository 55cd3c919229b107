"""Drafting tokens with the model's own multi-token prediction (MTP) head, on the leader's side."""

import math
from collections.abc import Iterable, Mapping

from spmd.engine.request import Request
from spmd.executor.mtp_worker import DraftStep
from spmd.executor.runner import Runner
from spmd.kernels.backend import Segment
from spmd.parallel.mtp import ReducedVocabulary
from spmd.sampling.draft_request import DraftRequest

RECENT_TOKENS = 64  # that show whether the reduced vocabulary suits a request's language


class MtpDrafter:
    """The head's KV cache lies in the requests' own pages, so there is none to manage here."""

    def __init__(self, runner: Runner) -> None:
        assert runner.mtp
        header, spec = runner.manifest.header, runner.manifest.header.spec
        self._runner, self._max_missed = runner, runner.mtp.max_missed
        self._reduced = ReducedVocabulary.of(header.layouts[spec.lm_head.role].rows)
        self._cache_group = spec.mtp_cache_group
        self._slots: dict[Request, int] = {}
        self._is_warm = False

    def slots(self, requests: Iterable[Request]) -> list[int]:
        """Returns the slots in which the head's ranks keep these requests' hidden states."""
        self._slots = {each: slot for each, slot in self._slots.items() if each.is_running}
        free = iter({*range(self._runner.sequences)} - {*self._slots.values()})
        return [
            self._slots[each] if each in self._slots else self._slots.setdefault(each, next(free))
            for each in requests
        ]

    def propose(
        self, drafts: Mapping[Request, list[int]]
    ) -> tuple[dict[Request, tuple[int, float]], int]:
        """Returns the token after each request's draft with its probability, and the rows to time.

        It returns none while a pipeline has steps in flight, which a draft would have to wait for.
        """
        if self._runner.has_steps_in_flight:
            return {}, 0
        batch, requests = [], []
        for request, draft in drafts.items():
            last, position = (draft or request.tokens)[-1], len(request.tokens) + len(draft) - 1
            batch.append(Segment([last], position, [request.tables[self._cache_group].pages]))
            requests.append(DraftRequest.like(request.sample_request(draft)))
        is_reduced = self._suits_reduced(drafts)
        self._runner.submit(DraftStep(batch, self.slots(drafts), requests, is_reduced))
        samples = zip(drafts, self._runner.collect(), strict=True)
        rows, self._is_warm = len(batch) * self._is_warm, True  # the first run is always slow
        return {each: (s.token, math.exp(s.logprob)) for each, s in samples if s}, rows

    def _suits_reduced(self, requests: Iterable[Request]) -> bool:
        recent = [token for each in requests for token in each.tokens[-RECENT_TOKENS:]]
        return sum(map(self._reduced.lacks, recent)) < self._max_missed * len(recent)

"""Speculative decoding: drafting tokens, which a step then verifies as extra rows.

A draft token is accepted only if the target model samples that very token, so the text never
changes. A row is added only if its chance of yielding a token outweighs the time that it takes.
"""

import math
import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from spmd.engine.acceptance import AcceptanceRates, StepCost
from spmd.engine.draft_model import DraftModel
from spmd.engine.mtp_drafter import MtpDrafter
from spmd.engine.ngram import LENGTHS, NgramProposer
from spmd.engine.request import Request
from spmd.kernels.backend import MAX_DRAFT

CONFIDENCES = (0.2, 0.4, 0.6, 0.8, 0.95)  # bounds on the draft model's own probability
# Each kind of draft token has its own acceptance rate, which starts from these. The kinds are
# numbered: n-gram lookups by the length of their match, then the draft model's by confidence.
LOOKUP_PRIORS = (0.3, 0.45, 0.55, 0.65, 0.8, 0.88, 0.93)
MODEL_PRIORS = (0.25, 0.4, 0.55, 0.7, 0.85, 0.95)
FIRST_OF_MODEL = len(LOOKUP_PRIORS)
MARGIN = 1.15  # by which a row must pay, since costs and acceptance rates are known only roughly
RETRY_STEPS = 24  # after which a draft model that has not paid is tried again


@dataclass
class Draft:
    """Draft tokens. The first `sent` are verified; the rest only update the acceptance rates."""

    tokens: list[int] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    sent: int = 0
    chance: float = 1.0  # that all sent tokens are accepted


class Speculator:
    def __init__(self, model: DraftModel | MtpDrafter | None) -> None:
        self._model = model
        self._acceptance = AcceptanceRates(LOOKUP_PRIORS + MODEL_PRIORS)
        self._model_acceptance = AcceptanceRates([0.7])  # over all of its confidences
        self._step_cost, self._model_step_cost = StepCost(), StepCost()
        self._lookups: WeakKeyDictionary[Request, NgramProposer] = WeakKeyDictionary()
        self._speedup = 1.0  # over plain decoding, in recent steps
        self._steps_without_model = 0

    def propose(self, requests: Sequence[Request], rows: int) -> list[Draft]:
        """Returns a draft for each decoding request, with at most `rows` tokens sent in all.

        A token's chance must pass a threshold: the tokens that its row's time would otherwise give.
        """
        if not requests or not self._step_cost.per_row:
            return [Draft() for _ in requests]
        rate = max(self._speedup, 1) * len(requests) / self._step_cost.seconds(len(requests))
        threshold = MARGIN * self._step_cost.per_row * rate
        longest = min(rows // len(requests), MAX_DRAFT)
        limits = [
            min(longest, r.end - len(r.tokens) - 1, r.slots - len(r.tokens)) for r in requests
        ]
        drafts = [
            self._look_up(request, limit, threshold)
            for request, limit in zip(requests, limits, strict=True)
        ]
        if self._model:
            short = [n for n, draft in enumerate(drafts) if draft.sent < min(2, limits[n])]
            found = self._run_model({requests[n]: limits[n] for n in short}, threshold, rate)
            for n in short:
                if (own := found[requests[n]]).tokens and own.sent >= drafts[n].sent:
                    drafts[n] = own
        return drafts

    def learn(self, draft: Draft, tokens: Sequence[int]) -> None:
        """Updates the acceptance rates from the tokens that the step really gave."""
        for drafted, kind, token in zip(draft.tokens, draft.kinds, tokens, strict=False):
            self._acceptance.record(kind, drafted == token)
            if kind >= FIRST_OF_MODEL:
                self._model_acceptance.record(0, drafted == token)

    def record_step(
        self, requests: int, rows: int, tokens: int, step_s: float, drafting_s: float
    ) -> None:
        """Takes the timing of a step that had no prefill."""
        self._step_cost.record(rows, step_s)
        speedup = tokens / requests * self._step_cost.seconds(requests) / (step_s + drafting_s)
        self._speedup += (speedup - self._speedup) / 30

    def _look_up(self, request: Request, limit: int, threshold: float) -> Draft:
        lookup, draft = self._lookups.setdefault(request, NgramProposer()), Draft()
        tokens, matched = lookup.propose(request.tokens, limit + 1)
        for n, token in enumerate(tokens):
            kind = bisect_right(LENGTHS, matched + n) - 1
            if not self._add(draft, token, kind, threshold if n < limit else math.inf):
                break
        return draft

    def _run_model(
        self, limits: dict[Request, int], threshold: float, rate: float
    ) -> dict[Request, Draft]:
        """Drafts a token at a time for each request, while that is expected to pay."""
        assert self._model
        drafts = {request: Draft() for request in limits}
        self._steps_without_model += 1
        active = list(limits)
        while active:
            model_cost = self._model_step_cost.seconds(len(active)) * rate / len(active)
            expected = self._model_acceptance.rates[0]
            is_due = self._steps_without_model > RETRY_STEPS and threshold < 1
            active = [
                r for r in active if is_due or drafts[r].chance * expected > threshold + model_cost
            ]
            if not active:
                break
            started, self._steps_without_model = time.perf_counter(), 0
            proposals, rows = self._model.propose({r: drafts[r].tokens for r in active})
            if 0 < rows <= 2 * len(proposals):  # and not a prompt that it had to catch up on
                self._model_step_cost.record(len(proposals), time.perf_counter() - started)
            active = list(proposals)  # without those that the draft model's cache has no room for
            for request, (token, confidence) in proposals.items():
                draft = drafts[request]
                kind = FIRST_OF_MODEL + bisect_right(CONFIDENCES, confidence)
                if not self._add(draft, token, kind, threshold) or draft.sent == limits[request]:
                    active.remove(request)
        return drafts

    def _add(self, draft: Draft, token: int, kind: int, threshold: float) -> bool:
        """Returns whether the token is worth a row, and so is sent."""
        draft.tokens.append(token)
        draft.kinds.append(kind)
        if is_worth := draft.chance * self._acceptance.rates[kind] > threshold:
            draft.sent, draft.chance = draft.sent + 1, draft.chance * self._acceptance.rates[kind]
        return is_worth

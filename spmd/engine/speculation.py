"""Guessing tokens ahead, for a step to check as more rows.

A guess stands only if it is the very token that the sampler draws, so no text ever changes. A row
is added where the chance that it yields a token outweighs the time that it takes.
"""

import math
import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from spmd.engine.acceptance import Acceptance, StepCost
from spmd.engine.draft_model import DraftModel
from spmd.engine.ngram import LENGTHS, Lookup
from spmd.engine.request import Request
from spmd.parallel.plan import MAX_DRAFT

CONFIDENCES = (0.2, 0.4, 0.6, 0.8, 0.95)  # the draft model's own, by which its guesses are sorted
# Kinds of guess are numbered: lookups by the length of their match, then the model's by confidence.
LOOKUP_PRIORS = (0.3, 0.45, 0.55, 0.65, 0.8, 0.88, 0.93)
MODEL_PRIORS = (0.25, 0.4, 0.55, 0.7, 0.85, 0.95)
FIRST_OF_MODEL = len(LOOKUP_PRIORS)
MARGIN = 1.15  # by which a row must pay, since rows and odds are known only roughly
RETRY_STEPS = 24  # after which a draft model that has not paid is tried again


@dataclass
class Draft:
    """Guesses beyond those that are sent are still checked against the answer, to learn from."""

    tokens: list[int] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    sent: int = 0
    chance: float = 1.0  # that all which are sent hold


class Speculator:
    def __init__(self, model: DraftModel | None) -> None:
        self._model = model
        self._odds = Acceptance(LOOKUP_PRIORS + MODEL_PRIORS)
        self._model_odds = Acceptance([0.7])  # of a guess whose confidence is not known yet
        self._step, self._model_step = StepCost(), StepCost()
        self._lookups: WeakKeyDictionary[Request, Lookup] = WeakKeyDictionary()
        self._gain, self._unmodelled = 1.0, 0  # the recent speed over that of plain decoding

    def propose(self, requests: Sequence[Request], rows: int) -> list[Draft]:
        """For the requests that decode in a step, with so many rows to spare among them.

        A guess must clear a bar: the tokens that the time of its row would otherwise yield.
        """
        if not requests or not self._step.per_row:
            return [Draft() for _ in requests]
        rate = max(self._gain, 1) * len(requests) / self._step.seconds(len(requests))
        bar, most = MARGIN * self._step.per_row * rate, min(rows // len(requests), MAX_DRAFT)
        rooms = [min(most, r.end - len(r.tokens) - 1, r.slots - len(r.tokens)) for r in requests]
        drafts = [
            self._look_up(request, room, bar) for request, room in zip(requests, rooms, strict=True)
        ]
        if self._model:
            unsure = [n for n, draft in enumerate(drafts) if draft.sent < min(2, rooms[n])]
            found = self._ask_model({requests[n]: rooms[n] for n in unsure}, bar, rate)
            for n in unsure:
                if (own := found[requests[n]]).tokens and own.sent >= drafts[n].sent:
                    drafts[n] = own
        return drafts

    def learn(self, draft: Draft, tokens: Sequence[int]) -> None:
        """From the tokens that the step really gave."""
        for guess, kind, token in zip(draft.tokens, draft.kinds, tokens, strict=False):
            self._odds.record(kind, guess == token)
            if kind >= FIRST_OF_MODEL:
                self._model_odds.record(0, guess == token)

    def time(self, requests: int, rows: int, tokens: int, step_s: float, drafting_s: float) -> None:
        """Of a step that only decoded."""
        self._step.record(rows, step_s)
        gain = tokens / requests * self._step.seconds(requests) / (step_s + drafting_s)
        self._gain += (gain - self._gain) / 30

    def _look_up(self, request: Request, room: int, bar: float) -> Draft:
        lookup, draft = self._lookups.setdefault(request, Lookup()), Draft()
        tokens, matched = lookup.guess(request.tokens, room + 1)
        for n, token in enumerate(tokens):
            kind = bisect_right(LENGTHS, matched + n) - 1
            if not self._add(draft, token, kind, bar if n < room else math.inf):
                break
        return draft

    def _ask_model(
        self, rooms: dict[Request, int], bar: float, rate: float
    ) -> dict[Request, Draft]:
        assert self._model
        drafts, self._unmodelled = {request: Draft() for request in rooms}, self._unmodelled + 1
        active = list(rooms)
        while active:
            effort = self._model_step.seconds(len(active)) * rate / len(active)
            hope = self._model_odds.rates[0]
            is_due = self._unmodelled > RETRY_STEPS and bar < 1
            active = [r for r in active if is_due or drafts[r].chance * hope > bar + effort]
            if not active:
                break
            started, self._unmodelled = time.perf_counter(), 0
            guesses, rows = self._model.propose({r: drafts[r].tokens for r in active})
            if 0 < rows <= 2 * len(guesses):  # and not a prompt that it had to catch up on
                self._model_step.record(len(guesses), time.perf_counter() - started)
            active = list(guesses)  # without those that the draft model's cache has no room for
            for request, (token, confidence) in guesses.items():
                draft = drafts[request]
                kind = FIRST_OF_MODEL + bisect_right(CONFIDENCES, confidence)
                if not self._add(draft, token, kind, bar) or draft.sent == rooms[request]:
                    active.remove(request)
        return drafts

    def _add(self, draft: Draft, token: int, kind: int, bar: float) -> bool:
        """Returns whether the guess is worth its row."""
        draft.tokens.append(token)
        draft.kinds.append(kind)
        if is_worth := draft.chance * self._odds.rates[kind] > bar:
            draft.sent, draft.chance = draft.sent + 1, draft.chance * self._odds.rates[kind]
        return is_worth

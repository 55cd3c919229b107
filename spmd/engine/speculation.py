"""Speculative decoding: drafting tokens, which a step then verifies as extra rows.

A draft token is accepted only if the target model samples that very token, so the text never
changes. A row is added only if its chance of yielding a token outweighs the time that it takes.

A pipeline with few requests has idle stages. There a draft is cut into short windows, which follow
each other through the stages without waiting to be verified, as in PipeInfer.
"""

import math
import time
from bisect import bisect_right
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from spmd.engine.acceptance import AcceptanceRates, StepCost
from spmd.engine.draft_model import DraftModel
from spmd.engine.mtp_drafter import MtpDrafter
from spmd.engine.ngram import LENGTHS, NgramProposer
from spmd.engine.request import Request
from spmd.engine.sequence import Draft
from spmd.kernels.backend import MAX_DRAFT

CONFIDENCES = (0.2, 0.4, 0.6, 0.8, 0.95)  # bounds on the draft model's own probability
# Each kind of draft token has its own acceptance rate, which starts from these. The kinds are
# numbered: n-gram lookups by the length of their match, then the draft model's by confidence.
LOOKUP_PRIORS = (0.3, 0.45, 0.55, 0.65, 0.8, 0.88, 0.93)
MODEL_PRIORS = (0.25, 0.4, 0.55, 0.7, 0.85, 0.95)
FIRST_OF_MODEL = len(LOOKUP_PRIORS)
MARGIN = 1.15  # by which a row must pay, since costs and acceptance rates are known only roughly
RETRY_STEPS = 24  # after which a draft model that has not paid is tried again
MIN_CHANCE = 0.2  # for a row on idle stages, since it may yet hold up the step after a miss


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
        limits = [min(longest, _room(request)) for request in requests]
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

    def propose_window(self, request: Request, rows: int, windows: int, is_ahead: bool) -> int:
        """Drafts for a request that may have so many `windows` in flight.

        Returns how many more tokens of its draft to send, up to `rows`. A row slows its window in
        every stage, but another window reads the weights again. The longer that a run of accepted
        tokens is expected to be, the more rows are best.
        """
        draft, cost, rates = request.draft, self._step_cost, self._acceptance.rates
        limit = min(rows, MAX_DRAFT if cost.per_row else int(is_ahead), _room(request))
        chance = self._chance(draft)
        self._steps_without_model += 1
        for count in range(limit):
            at, before = draft.sent + count, count + (not is_ahead)  # the rows that it would join
            least = MARGIN * MIN_CHANCE / max(chance, 1e-9)
            if delay := MARGIN * (windows - 1) * cost.per_row * before * (before + 1):
                least = max(least, 1 - cost.fixed / delay)
            # What the draft model gave earlier is kept, as it took time.
            if at == len(draft.tokens) or draft.kinds[at] < FIRST_OF_MODEL:
                del draft.tokens[at:], draft.kinds[at:]
                self._draft_token(request, least)
            if at == len(draft.tokens) or rates[draft.kinds[at]] < least:
                return count
            chance *= rates[draft.kinds[at]]
        return limit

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

    def _draft_token(self, request: Request, least: float) -> None:
        """Appends the likeliest token. The draft model runs if it may reach the rate `least`."""
        draft, rates = request.draft, self._acceptance.rates
        found = self._matches(request, 1, draft.tokens)
        expected = self._model_acceptance.rates[0]
        gain = expected - max((rates[kind] for _, kind in found), default=0)
        saves_time = gain * self._step_cost.seconds(1) >= MARGIN * self._model_step_cost.seconds(1)
        is_due = self._steps_without_model > RETRY_STEPS and least < 1
        if self._model and (is_due or (saves_time and expected >= least)):
            found += self._ask_model({request: draft.tokens}).values()
        if found:
            draft.append(*max(found, key=lambda each: rates[each[1]]))

    def _matches(
        self, request: Request, count: int, draft: Sequence[int] = ()
    ) -> list[tuple[int, int]]:
        """Returns the tokens that lookup finds, each with its kind."""
        lookup = self._lookups.setdefault(request, NgramProposer())
        tokens, matched = lookup.propose(request.tokens, count, draft)
        return [(token, bisect_right(LENGTHS, matched + n) - 1) for n, token in enumerate(tokens)]

    def _look_up(self, request: Request, limit: int, threshold: float) -> Draft:
        draft = Draft()
        for n, (token, kind) in enumerate(self._matches(request, limit + 1)):
            if not self._add(draft, token, kind, threshold if n < limit else math.inf):
                break
        return draft

    def _run_model(
        self, limits: dict[Request, int], threshold: float, rate: float
    ) -> dict[Request, Draft]:
        """Drafts a token at a time for each request, while that is expected to pay."""
        drafts = {request: Draft() for request in limits}
        self._steps_without_model += 1
        active = list(limits)
        while active:
            model_cost = self._model_step_cost.seconds(len(active)) * rate / len(active)
            expected = self._model_acceptance.rates[0]
            is_due = self._steps_without_model > RETRY_STEPS and threshold < 1
            least = -math.inf if is_due else threshold + model_cost
            active = [r for r in active if self._chance(drafts[r]) * expected > least]
            if not active:
                break
            proposals = self._ask_model({r: drafts[r].tokens for r in active})
            active = list(proposals)  # without those that the draft model's cache has no room for
            for request, (token, kind) in proposals.items():
                draft = drafts[request]
                if not self._add(draft, token, kind, threshold) or draft.sent == limits[request]:
                    active.remove(request)
        return drafts

    def _ask_model(self, drafts: dict[Request, list[int]]) -> dict[Request, tuple[int, int]]:
        """Returns the token after each draft, and its kind."""
        assert self._model
        started, self._steps_without_model = time.perf_counter(), 0
        proposals, rows = self._model.propose(drafts)
        if 0 < rows <= 2 * len(proposals):  # and not a prompt that it had to catch up on
            self._model_step_cost.record(len(proposals), time.perf_counter() - started)
        return {
            request: (token, FIRST_OF_MODEL + bisect_right(CONFIDENCES, confidence))
            for request, (token, confidence) in proposals.items()
        }

    def _chance(self, draft: Draft) -> float:
        """Returns the chance that all of its sent tokens are accepted."""
        return math.prod(self._acceptance.rates[kind] for kind in draft.kinds[: draft.sent])

    def _add(self, draft: Draft, token: int, kind: int, threshold: float) -> bool:
        """Returns whether the token is worth a row, and so is sent."""
        draft.append(token, kind)
        is_worth = self._chance(draft) * self._acceptance.rates[kind] > threshold
        draft.sent += is_worth
        return is_worth


def _room(request: Request) -> int:
    """Returns how many more draft tokens its length limit and its pages allow."""
    return max(min(request.end - 1, request.slots) - len(request.tokens) - request.draft.sent, 0)

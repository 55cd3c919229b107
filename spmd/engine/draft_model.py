"""A small model that guesses the large one's tokens. It runs on one rank, and sends nothing."""

from collections.abc import Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
from msgspec import structs

from spmd.engine.request import Request
from spmd.kernels.backend import PAGE, Executable, Segment
from spmd.kernels.formats import Floats
from spmd.parallel.plan import STEP_ROWS

MAX_GROUPS = 4


class DraftModel:
    """It has a cache of its own, with the same page numbers, which it fills when it needs them."""

    def __init__(self, executable: Executable, vocabulary: int) -> None:
        self._executable, self._vocabulary = executable, vocabulary
        self._keys: dict[int, bytes] = {}  # of the pages that it has filled
        # For each request: its list of pages, and how many tokens and which guesses are in them.
        self._seen: WeakKeyDictionary[Request, tuple[list[int], int, list[int]]] = (
            WeakKeyDictionary()
        )

    def guess(self, drafts: Mapping[Request, list[int]]) -> tuple[list[tuple[int, float]], int]:
        """The token after each request's draft, with its confidence; and the rows that it took."""
        batch, rows, most = [], 0, STEP_ROWS // len(drafts)
        for request, draft in drafts.items():
            start = self._computed(request, draft)
            fresh = request.tokens[start:] + draft[max(start - len(request.tokens), 0) :]
            rows, behind = rows + len(fresh), max(len(fresh) - most, 0)
            for at in range(0, behind, STEP_ROWS):
                chunk = fresh[at : min(at + STEP_ROWS, behind)]
                self._executable.run([Segment(chunk, start + at, [request.pages] * MAX_GROUPS, 0)])
            batch.append(Segment(fresh[behind:], start + behind, [request.pages] * MAX_GROUPS))
            self._note(request, start, draft)
        logits = self._executable.run(batch)[:, : self._vocabulary]
        return list(map(_choose, drafts.items(), logits)), rows

    def _computed(self, request: Request, draft: list[int]) -> int:
        pages, count, guesses = self._seen.get(request, ([], 0, []))
        if pages is request.pages:  # a request gets a new list whenever it starts to run
            ahead = request.tokens[count:] + draft
            count += next(
                (n for n, (a, b) in enumerate(zip(guesses, ahead, strict=False)) if a != b),
                min(len(guesses), len(ahead)),
            )
        else:
            held = [
                self._keys.get(p) == k for p, k in zip(request.pages, request.keys, strict=False)
            ]
            count = PAGE * [*held, False].index(False)
        return min(count, len(request.tokens) + len(draft) - 1)

    def _note(self, request: Request, start: int, draft: list[int]) -> None:
        self._seen[request] = request.pages, len(request.tokens), list(draft)
        for n in range(max(start // PAGE - 1, 0), len(request.pages)):
            self._keys[request.pages[n]] = request.keys[n] if n < len(request.keys) else b""


def _choose(asked: tuple[Request, list[int]], logits: Floats) -> tuple[int, float]:
    """It draws with the large model's own noise, so that like odds give like tokens."""
    request, draft = asked
    question = request.draw(draft)
    question = structs.replace(
        question, sampler=replace(question.sampler, top_p=1.0), logprobs=None
    )
    if not np.isfinite(logits.max()):
        return 0, 0.0
    shortlist = question.shortlist(logits, 0)
    token = question.answer(shortlist, None).token
    return token, float(np.exp(logits[token] - logits.max()) / np.exp(logits - logits.max()).sum())

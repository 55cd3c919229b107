"""One sequence that has the whole KV cache, for asking about the logits of known text."""

from collections.abc import Sequence
from typing import Any

from spmd.errors import UserError
from spmd.executor.runner import Runner
from spmd.executor.worker import Step
from spmd.kernels.backend import Segment, pages_for
from spmd.parallel.plan import chunk_rows
from spmd.sampling.logits_requests import NOT_FINITE, AllLogits, NllRequest


class CachedSequence:
    def __init__(self, runner: Runner) -> None:
        self.tokens: list[int] = []
        self._runner = runner

    def extend(
        self, tokens: Sequence[int], questions: Sequence[NllRequest | AllLogits]
    ) -> list[Any]:
        """Appends tokens, and answers a question about the logits after each of the last ones."""
        rows = chunk_rows(len(tokens), len(self._runner.plan.stages))
        unasked, starts = len(tokens) - len(questions), range(0, len(tokens), rows)
        groups = len(self._runner.manifest.spec.cache_groups)
        for start in starts:
            chunk, position = list(tokens[start : start + rows]), len(self.tokens)
            asked = questions[max(start - unasked, 0) : max(start + rows - unasked, 0)]
            pages = range(pages_for(position + len(chunk)))
            self._runner.submit(
                Step([Segment(chunk, position, [pages] * groups, len(asked))], asked)
            )
            self.tokens += chunk
        answers = [answer for _ in starts for answer in self._runner.collect()]
        if any(answer is None for answer in answers):
            raise UserError(NOT_FINITE)
        return answers

"""One sequence that has the whole KV cache to itself, for the logits of known text."""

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
        self, tokens: Sequence[int], requests: Sequence[NllRequest | AllLogits]
    ) -> list[Any]:
        """Appends tokens, and returns the result of a logits request for each of the last ones."""
        rows = chunk_rows(len(tokens), len(self._runner.plan.stages))
        skipped, starts = len(tokens) - len(requests), range(0, len(tokens), rows)
        for start in starts:
            chunk, position = list(tokens[start : start + rows]), len(self.tokens)
            wanted = requests[max(start - skipped, 0) : max(start + rows - skipped, 0)]
            # A windowed group's pool holds a window and a step, so it serves as a ring buffer.
            pages = range(pages_for(position + len(chunk)))
            tables = [[page % pool.pages for page in pages] for pool in self._runner.pools]
            self._runner.submit(Step([Segment(chunk, position, tables, len(wanted))], wanted))
            self.tokens += chunk
        results = [result for _ in starts for result in self._runner.collect()]
        if any(result is None for result in results):
            raise UserError(NOT_FINITE)
        return results

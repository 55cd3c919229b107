"""One sequence of tokens and its place in the KV cache."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from spmd.engine.runner import STEP_ROWS, Runner
from spmd.kernels.backend import Segment, pages_for
from spmd.kernels.formats import Floats


class CachedSequence:
    def __init__(self, runner: Runner) -> None:
        self.tokens: list[int] = []
        self._runner = runner

    def rewind(self, prompt: Sequence[int]) -> Sequence[int]:
        """Keeps the cached tokens that `prompt` starts with, and returns the rest: one at least."""
        pairs = zip(self.tokens, prompt[:-1], strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        del self.tokens[shared:]
        return prompt[shared:]

    def extend(self, tokens: Sequence[int]) -> Floats:
        """Appends tokens, and returns the logits that follow the last."""
        *_, logits = self.steps(tokens, every_row=False)
        last: Floats = logits[0]
        return last

    def steps(self, tokens: Sequence[int], every_row: bool) -> Iterator[Floats]:
        """Appends tokens a step at a time, and yields each step's logits."""
        for start in range(0, len(tokens), STEP_ROWS):
            chunk, position = list(tokens[start : start + STEP_ROWS]), len(self.tokens)
            outputs = len(chunk) if every_row else int(start + STEP_ROWS >= len(tokens))
            pages = range(pages_for(position + len(chunk)))
            logits = self._runner.step([Segment(chunk, position, pages, outputs)])
            self.tokens += chunk
            yield logits

"""What a job will ask of the model."""

from typing import NamedTuple

from spmd.io.errors import UserError
from spmd.io.model_file import Header
from spmd.planning.plan import STEP_ROWS, output_rows

PROMPT_PER_ANSWER = 0.5  # tokens prefilled for each one decoded, in the use that is planned for


class Demand(NamedTuple):
    context: int | None = None  # None asks for as much as fits
    cache_tokens: int | None = None
    sequences: int = 1  # the most at once
    requests: int = 1  # that are known to be waiting
    scores_prompts: bool = False  # whether it wants the logits of every row
    draft: Header | None = None
    rounds_cache: bool = False

    def check(self) -> None:
        context, tokens = self.context, self.cache_tokens
        if context and tokens and tokens < context:
            raise UserError(f"--cache-tokens {tokens} cannot hold a --context of {context}")

    @property
    def at_once(self) -> int:
        return min(self.sequences, self.requests)

    @property
    def outputs(self) -> int:
        """The most rows of logits in a step."""
        return STEP_ROWS if self.scores_prompts else output_rows(self.sequences)

    def seconds(self, decode_s: float, prefill_s: float) -> float:
        """For each token of an answer, with its part of the prompt."""
        rows = PROMPT_PER_ANSWER + 1 - 1 / self.at_once
        return decode_s / self.at_once + rows * prefill_s

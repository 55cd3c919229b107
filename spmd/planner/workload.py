"""The load that a job is planned for: its context, its sequences and its cache."""

from typing import Literal, NamedTuple

from spmd.errors import UserError
from spmd.io.header import Header
from spmd.parallel.plan import STEP_ROWS, output_rows
from spmd.planner.cache_size import StatePoolSize

PROMPT_PER_ANSWER = 0.5  # tokens prefilled for each one decoded, in the use that is planned for
TOKENS_PER_SEQUENCE = 512
TOKENS_PER_CLIENT = 4096  # a server also keeps each client's chat between its turns
SPARE_MEMORY_USED = 0.75  # of what is left beyond the context, since a server stays for long
RESERVED_TOKENS = 256
TOKENS_PER_STATE = 2048  # whose keys and values take about as much memory as a recurrent state


class Workload(NamedTuple):
    context: int | None = None  # None asks for as much as fits
    cache_tokens: int | None = None
    sequences: int = 1  # the most at once
    requests: int = 1  # that are known to be waiting
    scores_prompts: bool = False  # whether it wants the logits of every row
    draft: Header | None = None
    quantizes_cache: bool = False
    is_server: bool = False  # whether requests come from many clients, at any time
    mtp: Literal["auto", "always", "never"] = "never"  # whether to load the model's MTP head
    mtp_placement: Literal["auto", "split", "one"] = "auto"
    mtp_vocabulary: Literal["auto", "full", "reduced"] = "auto"

    def check(self) -> None:
        context, tokens = self.context, self.cache_tokens
        if context and tokens and tokens < context:
            raise UserError(f"--cache-tokens {tokens} cannot hold a --context of {context}")

    @property
    def concurrency(self) -> int:
        return min(self.sequences, self.requests)

    @property
    def outputs(self) -> int:
        """The most rows of logits in a step."""
        return STEP_ROWS if self.scores_prompts else output_rows(self.sequences)

    @property
    def reserved_tokens(self) -> int:
        """Cache beyond the context, so that a short request can run beside the longest one."""
        return RESERVED_TOKENS if self.is_server and not self.cache_tokens else 0

    def spare_tokens(self, model_context: int) -> int:
        """Returns the part of `--cache-tokens` that running sequences could never fill."""
        return max((self.cache_tokens or 0) - self.sequences * (self.context or model_context), 0)

    def state_pool(self, cache_tokens: int, model_context: int) -> StatePoolSize:
        """Returns the slots of recurrent state. Where memory cuts the cache, they shrink with it.

        A chat leaves snapshots at the ends of its prompt and of its answer. A few more are for
        system prompts, and for those that are being taken.
        """
        share, spare = cache_tokens // TOKENS_PER_STATE, self.spare_tokens(model_context)
        sequences = self.sequences if self.cache_tokens else min(self.sequences, 2 + share)
        useful = 2 * sequences + 4 + spare // TOKENS_PER_STATE
        return StatePoolSize(sequences, min(useful, 3 + share))

    def default_cache_tokens(self, context: int, room: float, is_recurrent: bool) -> int:
        """Returns the cache size for all its sequences, if memory has `room` for so many tokens."""
        if self.is_server:
            room = context + (room - context) * SPARE_MEMORY_USED
        each = min(TOKENS_PER_CLIENT if self.is_server else TOKENS_PER_SEQUENCE, context)
        each = max(each, TOKENS_PER_STATE * is_recurrent)
        return int(max(context, min(room, self.sequences * each))) + self.reserved_tokens

    def seconds(self, decode_s: float, prefill_s: float) -> float:
        """Returns the time for one generated token, with its part of the prompt's prefill."""
        rows = PROMPT_PER_ANSWER + 1 - 1 / self.concurrency
        return decode_s / self.concurrency + rows * prefill_s

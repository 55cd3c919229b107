"""A sequence of tokens, as the scheduler and the KV cache manager see it."""

import hashlib
from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from spmd.engine.prompt_logprobs import PromptLogprobs
from spmd.kernels.backend import PAGE


@dataclass
class PageTable:
    """A sequence's pages in one cache group, for positions 0, 32, 64 and so on."""

    pages: list[int]
    first_held: int = 0  # earlier entries have slid out of the window, and are only placeholders


@dataclass
class RecurrentState:
    """What a sequence holds in the cache group of recurrent layers."""

    slot: int
    length: int  # the tokens that the state has seen; accepted drafts are applied a step later
    source: int | None  # the snapshot that its first step will start from
    reserved: dict[int, int] = field(default_factory=dict)  # snapshots to take, by length in pages
    # The hashes of the snapshots that end its prompt and its answer so far.
    prompt_end: bytes | None = None
    answer_end: bytes | None = None
    question_end: bytes | None = None  # in a run of tool calls, of the prompt that began the run
    earlier_turn: "RecurrentState | None" = None  # from one of whose ends it has started


@dataclass
class Draft:
    """Draft tokens. The first `sent` are verified; the rest only update the acceptance rates."""

    tokens: list[int] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    sent: int = 0

    def append(self, token: int, kind: int) -> None:
        self.tokens.append(token)
        self.kinds.append(kind)

    def after(self, count: int) -> "Draft":
        """Returns what is left once its first tokens have been accepted."""
        return Draft(self.tokens[count:], self.kinds[count:], self.sent - count)


@dataclass(eq=False)
class Window:
    """A sequence's rows in one step that each give a sample: a token, and the drafts after it."""

    rows: int = 1
    is_ahead: bool = False  # whether its first token is a draft too, of the last window's sample


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    group: Hashable = field(default_factory=object)  # the scheduler is fair between groups
    salt: bytes = b""  # sequences share pages only if this is equal
    computed: int = 0  # tokens whose keys and values are in the cache, or on their way there
    cached: int | None = None  # tokens that the prefix cache had when it first ran
    tables: list[PageTable] = field(default_factory=list)  # for each cache group, while it runs
    state: RecurrentState | None = None  # likewise, if the model has recurrent layers
    prompt_length: int = 0  # the tokens that it had when it first ran
    hashes: list[bytes] = field(default_factory=list)  # of its full pages, filled in on demand
    # The lengths, in pages, of the prefixes within its prompt that later requests may well share.
    branch_points: set[int] = field(default_factory=set)
    reasoning_start: int | None = None  # the position of the prompt's first `<think>`
    last_scheduled: int = 0  # the higher, the more recently it was in a step
    draft: Draft = field(default_factory=Draft)  # of what follows `tokens`
    windows: list[Window] = field(default_factory=list)  # in flight and unspoiled, the oldest first
    prompt_logprobs: PromptLogprobs | None = None  # if they are wanted

    @property
    def has_step_in_flight(self) -> bool:
        """Whether a step that will give its next token is under way."""
        return bool(self.windows)

    @property
    def is_running(self) -> bool:
        return bool(self.tables)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def slots(self) -> int:
        """The length that it can reach with the pages that it has."""
        return PAGE * min(len(table.pages) for table in self.tables)

    @property
    def reusable_pages(self) -> int:
        """How many pages it could take from the prefix cache. Its last token must run."""
        if (logprobs := self.prompt_logprobs) and not logprobs.is_done:
            return logprobs.next_row // PAGE
        return (len(self.tokens) - 1) // PAGE

    def scored_rows(self, start: int, stop: int) -> range:
        """Returns those of a segment's rows that are to give prompt logprobs."""
        return self.prompt_logprobs.rows_within(start, stop) if self.prompt_logprobs else range(0)

    def send_drafts(self, count: int) -> None:
        """Adds the next tokens of its draft to its newest window."""
        self.draft.sent += count
        self.windows[-1].rows += count

    def drop_windows(self) -> None:
        self.draft, self.windows = Draft(), []

    def page_tables(self) -> list[list[int]]:
        """Returns a copy of its tables, for a `Segment`."""
        return [list(table.pages) for table in self.tables]

    def page_hash(self, index: int) -> bytes:
        """Returns a hash of a full page's tokens, and of all that come before them."""
        hashes = self.hashes
        for n in range(len(hashes), index + 1):
            parent = hashes[-1] if hashes else _hash(self.salt, ())
            hashes.append(_hash(parent, self.tokens[n * PAGE : (n + 1) * PAGE]))
        return hashes[index]


def _hash(parent: bytes, tokens: Iterable[int]) -> bytes:
    return hashlib.blake2b(parent + array("I", tokens).tobytes(), digest_size=16).digest()

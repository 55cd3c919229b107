"""A sequence of tokens, as the scheduler and the KV cache manager see it."""

import hashlib
from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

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
    has_step_in_flight: bool = False  # whether a step that will give its next token is under way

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
        return (len(self.tokens) - 1) // PAGE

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

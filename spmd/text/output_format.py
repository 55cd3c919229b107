"""What a request allows the model to write. A grammar can enforce it."""

from collections.abc import Sequence
from typing import NamedTuple

from spmd.text.dialects import Thinking, ToolCallFormat
from spmd.text.schemas import Schema


class Tool(NamedTuple):
    name: str
    parameters: Schema
    is_strict: bool  # if not, keywords that cannot be enforced are ignored


class OutputFormat(NamedTuple):
    """What the model may write: optional reasoning, and then text or tool calls."""

    thinking: Thinking | None = None
    schema: Schema | None = None  # of the text
    dialect: ToolCallFormat | None = None
    tools: Sequence[Tool] = ()
    must_call: bool = False
    one_call: bool = False
    is_strict: bool = True  # for `schema`, as a tool's is for its parameters

    @property
    def markers(self) -> tuple[str, ...]:
        """The special tokens that the answer may have."""
        return tuple(x for each in (self.thinking, self.dialect) if each for x in each.tokens)

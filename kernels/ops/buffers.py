"""The activations that ops read and write."""

from dataclasses import dataclass
from enum import IntEnum


class Rows(IntEnum):
    """Which of a step's rows a buffer holds."""

    TOKENS = 0  # all of them
    OUTPUTS = 1  # those whose logits are wanted


@dataclass(frozen=True)
class Buffer:
    """Float32 activations, `width` for each row."""

    name: str
    width: int
    rows: Rows = Rows.TOKENS
    slots: int = 1  # in an MoE layer, each row has one for each of its experts

    @property
    def row_bytes(self) -> int:
        return 4 * self.slots * self.width

"""One language model across several ordinary machines."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spmd.llm import LLM

__all__ = ["LLM"]


def __getattr__(name: str) -> object:
    if name != "LLM":
        raise AttributeError(f"module 'spmd' has no attribute {name!r}")
    from spmd.llm import LLM  # slow to import, and `--help` has no use for it

    return LLM

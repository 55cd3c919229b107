"""Turns the arguments of `spmd.LLM`'s methods into the fields of one request or of several."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from spmd.errors import UserError

type Fields = dict[str, Any]


class Inputs(NamedTuple):
    each: list[Fields]
    is_single: bool  # whether the caller gave one, and not a list of one


def read_inputs(given: Any, name: str) -> Inputs:
    """Reads one prompt or chat, or an iterable of them. `name` is "prompt" or "messages"."""
    if isinstance(given, str | Mapping):
        return Inputs([_fields(given, name)], True)
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise UserError(f"{name}: expected text or a list, and got {type(given).__name__}")
    items = given.tolist() if hasattr(given, "tolist") else list(given)
    if not isinstance(items, list):  # an array with no dimensions
        return read_inputs(items, name)
    if _is_chat(items) or (name == "messages" and not items):
        return Inputs([{"messages": items}], True)
    if items and all(isinstance(each, Real) for each in items):
        return Inputs([{"prompt": items}], True)
    return Inputs([_fields(each, name) for each in items], False)


def _fields(item: Any, name: str) -> Fields:
    if isinstance(item, Mapping):
        return dict(item)
    return {"messages" if isinstance(item, list | tuple) and _is_chat(item) else name: item}


def _is_chat(items: list[Any] | tuple[Any, ...]) -> bool:
    is_mapping = bool(items) and isinstance(items[0], Mapping)
    return is_mapping and ("role" in items[0] or not items[0].keys() & {"prompt", "messages"})

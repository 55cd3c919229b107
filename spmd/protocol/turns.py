"""Joins the pieces that other APIs send into the turns of a chat."""

from collections.abc import Iterable
from itertools import groupby

from spmd.protocol.completions import Json


def as_turns(pieces: Iterable[Json]) -> list[Json]:
    """Takes messages whose contents are lists of parts, and joins neighbours of one role.

    Agents send system messages at any point. Many templates take one only at the start, so later
    ones become the user's.
    """
    turns, has_begun = list[Json](), False

    def role(piece: Json) -> str:
        nonlocal has_begun
        is_system = piece["role"] in ("system", "developer")
        has_begun |= not is_system
        return ("user" if has_begun else "system") if is_system else str(piece["role"])

    for name, group in groupby(pieces, role):
        run = list(group)
        if name == "tool":
            turns += run
            continue
        content, calls, thoughts = (
            [item for piece in run for item in piece.get(key, ())]
            for key in ("content", "tool_calls", "reasoning")
        )
        reasoning = "\n".join(thoughts) or None
        turns.append(
            {"role": name, "content": content, "tool_calls": calls, "reasoning_content": reasoning}
        )
    return turns


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def call_piece(id: str, name: str, arguments: str | Json) -> Json:
    call = {"id": id, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}

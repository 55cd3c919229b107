"""Converts OpenAI's messages and tools to the form that chat templates expect."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import xxhash

from spmd.errors import TooLongError, UserError
from spmd.server import bodies
from spmd.server.errors import ApiError
from spmd.text.dialects import ToolCallFormat
from spmd.text.tokenizer import Tokenizer, Verbatim


def template_message(message: bodies.Message) -> dict[str, Any]:
    role = "system" if message.role == "developer" else message.role
    if message.content is None and role != "assistant":
        raise ApiError(f"a {role} message needs a content", "messages")
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": list(map(_call, message.tool_calls or ())),
        "tool_call_id": role == "tool" and _short_id(message.tool_call_id or ""),
    }
    given = {name: value for name, value in optional.items() if value}
    return {"role": role, "content": _text(message.content), **given}


def with_calls_as_text(
    message: dict[str, Any], dialect: ToolCallFormat, tokenizer: Tokenizer
) -> dict[str, Any]:
    """Writes a message's tool calls into its content, for a template that ignores them."""
    if "tool_calls" not in message:
        return message
    functions = [tokenizer.hide(call["function"]) for call in message["tool_calls"]]
    calls = [(f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions]
    return message | {
        "content": Verbatim(tokenizer.hide(message["content"]) + dialect.write(calls))
    }


def render_leniently[T](
    render: Callable[[list[dict[str, Any]]], T], messages: list[dict[str, Any]]
) -> T:
    """Returns `render(messages)`, with the assistant's turns simplified if the template objects.

    Some templates refuse what their own model may say: Llama's refuses two calls in one turn, and
    Ministral's an answer that ended while it was still reasoning.
    """
    try:
        return render(messages)
    except UserError as error:
        simpler = [each for message in messages for each in _simplified(message)]
        if isinstance(error, TooLongError) or simpler == messages:
            raise
    return render(simpler)


def _simplified(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if message["role"] != "assistant":
        yield message
        return
    if "tool_calls" not in message:
        yield message | {"content": message["content"] or " "}
    for n, call in enumerate(message.get("tool_calls", ())):
        function = call["function"]
        if not isinstance(function["arguments"], dict):
            function = function | {"arguments": {"arguments": function["arguments"]}}
        turn = {"role": "assistant", "content": ""} if n else message
        yield turn | {"tool_calls": [call | {"function": function}]}


def template_tool(function: bodies.Function) -> dict[str, Any]:
    parameters = function.parameters or {"type": "object", "properties": {}}
    described = {"name": function.name, "description": function.description or ""}
    return {"type": "function", "function": described | {"parameters": parameters}}


def _text(content: str | list[bodies.ContentPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type != "text" or part.text is None:
            raise ApiError(
                f"a part of type {part.type:.40} is not supported; send text", "messages"
            )
    return "\n".join(part.text or "" for part in content)


def _call(call: bodies.ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments
    with suppress(ValueError, RecursionError):  # a client's history may hold a malformed call
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _short_id(call.id), "type": "function", "function": function}


def _short_id(id: str) -> str:
    """Returns a hash of the id, since Mistral's templates insist on nine letters or digits."""
    return xxhash.xxh3_64_hexdigest(id.encode())[:9]

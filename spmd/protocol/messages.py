"""Converts OpenAI's messages and tools to the form that chat templates expect."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, groupby
from typing import Any

import xxhash

from spmd.errors import TooLongError, UserError
from spmd.protocol import bodies
from spmd.protocol.errors import ApiError
from spmd.text import dialects
from spmd.text.dialects import ToolCallFormat
from spmd.text.template import shows_system
from spmd.text.tokenizer import Tokenizer, Verbatim

type Json = dict[str, Any]

# The words are those of DeepSeek V3.1's model card.
DEEPSEEK_RULES = """IMPORTANT: ALWAYS adhere to this exact format for tool use:
{example}

Where:
- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, chain them {chained}"""
DEEPSEEK_CHAINED = "directly without separators or spaces"
# Results have no tags, since a small model would copy them into its answers.
GENERIC_RESULT = "The function returned: {content}\nUse this to answer."
GENERIC_RULES = """You can call these functions:
{functions}

If the user asks for what a function gives, reply with:
{example}
For anything else, answer in plain words, without a function."""


def template_message(message: bodies.Message) -> Json:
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
    extra = message.extra if isinstance(message, bodies.OwnMessage) else {}
    return {"role": role, "content": _text(message.content), **given, **extra}


def for_template(
    template: str, messages: list[Json], tools: list[Json], tokenizer: Tokenizer
) -> list[Json]:
    """Returns the messages with their calls in the form that this template takes."""
    dialect = dialects.find_dialect(template)
    if not dialect and (tools or "tool_calls" not in template):
        return _with_generic_tools(messages, tools, template, tokenizer)
    if dialect == dialects.KIMI:
        return list(_numbered(messages, is_by_turn="loop.index0|string" in template))
    if dialect == dialects.GEMMA:
        return [_with_preamble_as("reasoning_content", each) for each in messages]
    if dialect == dialects.HARMONY:
        return list(_one_call_each([_with_preamble_as("thinking", each) for each in messages]))
    # DeepSeek's templates list no tools, and their versions disagree on how to take calls.
    is_deepseek = dialect in (dialects.DEEPSEEK_V3, dialects.DEEPSEEK_V3_1)
    if dialect and (is_deepseek or "tool_calls" not in template):
        messages = [_with_calls_as_text(each, dialect, tokenizer) for each in messages]
        if is_deepseek and tools and not re.search(r"\btools\b", template):
            return _with_tools_as_text(messages, tokenizer.hide(tools), dialect, tokenizer)
    return messages


def _with_generic_tools(
    messages: list[Json], tools: list[Json], template: str, tokenizer: Tokenizer
) -> list[Json]:
    """Writes tools, calls and results as plain turns, for a template that knows none of them."""
    turns = list[Json]()
    for is_result, run in groupby(messages, lambda each: each["role"] == "tool"):
        if is_result:
            results = map(GENERIC_RESULT.format_map, run)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += (_with_calls_as_text(each, dialects.GENERIC, tokenizer) for each in run)
    if not tools:
        return turns
    listed = (json.dumps(tokenizer.hide(each["function"]), ensure_ascii=False) for each in tools)
    example = dialects.GENERIC.write([("function_name", '{"parameter_name": "value"}')])
    rules = GENERIC_RULES.format(functions="\n".join(listed), example=example)
    first, text = turns[0], tokenizer.hide(turns[0]["content"])
    if first["role"] == "system":
        return [first | {"content": Verbatim(f"{text}\n\n{rules}")}, *turns[1:]]
    if shows_system(template):
        return [{"role": "system", "content": Verbatim(rules)}, *turns]
    return [first | {"content": Verbatim(f"{rules}\n\n{text}")}, *turns[1:]]


def _numbered(messages: list[Json], is_by_turn: bool) -> Iterator[Json]:
    """Kimi writes its calls' ids itself, and copies the form of those that it is shown.

    Its first template numbers the calls of each turn from 0, whatever their ids.
    """
    ids, numbers = dict[str, str](), count()
    for message in messages:
        numbers, calls = count() if is_by_turn else numbers, []
        for call in message.get("tool_calls", ()):
            ids[call["id"]] = f"functions.{call['function']['name']}:{next(numbers)}"
            calls.append(call | {"id": ids[call["id"]]})
        if (id := message.get("tool_call_id")) in ids:
            message = message | {"tool_call_id": ids[id]}
        yield message | {"tool_calls": calls} if calls else message


def _with_preamble_as(key: str, message: Json) -> Json:
    """Joins the text before calls to the reasoning, for a template that has no place for it."""
    if "tool_calls" not in message:
        return message
    texts = filter(None, (message.get(key) or message.get("reasoning_content"), message["content"]))
    return message | {"content": "", key: "\n\n".join(texts)}


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Puts each call just before its result, for a template that shows only a turn's first."""
    turn, calls = dict[str, Any](), list[Json]()
    for message in messages:
        if calls:
            id = message.get("tool_call_id")
            calls.sort(key=lambda call: call["id"] != id)
            yield turn | {"tool_calls": [calls.pop(0)]}
            turn, calls = {"role": "assistant", "content": ""}, calls if id else []
        if "tool_calls" in message and message is not messages[-1]:
            turn, calls = message, list(message["tool_calls"])
        else:
            yield message


def _with_tools_as_text(
    messages: list[Json], tools: list[Json], dialect: ToolCallFormat, tokenizer: Tokenizer
) -> list[Json]:
    """Lists the tools in the system prompt, in the form that DeepSeek V3.1 was trained on."""
    has_system = messages[0]["role"] == "system"
    parts = [tokenizer.hide(messages[0]["content"])] * has_system
    parts.append("## Tools\nYou have access to the following tools:")
    for function in (tool["function"] for tool in tools):
        parts.append(f"### {function['name']}\nDescription: {function['description']}")
        parts.append(f"Parameters: {json.dumps(function['parameters'], ensure_ascii=False)}")
    example = dialect.write([("tool_call_name", "tool_call_arguments")])
    example = example.removesuffix(dialect.end) + "{additional_tool_calls}" + dialect.end
    chained = "with a newline as separator" if dialect.between else DEEPSEEK_CHAINED
    parts.append(DEEPSEEK_RULES.format(example=example, chained=chained))
    return [{"role": "system", "content": Verbatim("\n\n".join(parts))}, *messages[has_system:]]


def _with_calls_as_text(message: Json, dialect: ToolCallFormat, tokenizer: Tokenizer) -> Json:
    """Writes a message's tool calls into its content, for a template that ignores them."""
    if "tool_calls" not in message:
        return message
    functions = [tokenizer.hide(call["function"]) for call in message["tool_calls"]]
    calls = [(f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions]
    content = Verbatim(tokenizer.hide(message["content"]) + dialect.write(calls))
    return {key: message[key] for key in message.keys() - {"tool_calls"}} | {"content": content}


def render_leniently[T](render: Callable[[list[Json]], T], messages: list[Json]) -> T:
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


def _simplified(message: Json) -> Iterator[Json]:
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


def template_tool(function: bodies.Function) -> Json:
    parameters = function.parameters or {"type": "object", "properties": {}}
    described = {"name": function.name, "description": function.description or ""}
    return {"type": "function", "function": described | {"parameters": parameters}}


def _text(content: str | list[bodies.ContentPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type != "text" or part.text is None:
            problem = f"a part of type {part.type:.40} is not supported"
            served = "only text is served, not images, audio or files"
            raise ApiError(f"{problem}: {served}; send parts of type text", "messages")
    return "\n".join(part.text or "" for part in content)


def _call(call: bodies.ToolCall) -> Json:
    arguments = call.function.arguments
    with suppress(ValueError, RecursionError):  # a client's history may hold a malformed call
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _short_id(call.id), "type": "function", "function": function}


def _short_id(id: str) -> str:
    """Returns a hash of the id, since Mistral's templates insist on nine letters or digits."""
    return xxhash.xxh3_64_hexdigest(id.encode())[:9]

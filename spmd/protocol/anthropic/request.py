"""A request to Anthropic's Messages API, as a chat."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from spmd.protocol import bodies
from spmd.protocol.completions import Json
from spmd.protocol.errors import ApiError
from spmd.protocol.turns import as_turns, call_piece, text_part

# Claude Code begins its system prompt with this. It changes with each request, so no prefix would
# ever be found in the cache.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\n]*;)*\s*")
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Source(Struct):
    type: str
    data: str | None = None
    content: "str | list[ContentBlock] | None" = None


class ContentBlock(Struct):
    type: str
    text: str | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: "str | list[ContentBlock] | None" = None  # of a tool's or a search's result
    source: str | Source | None = None  # of a search's result, or of a document
    title: str | None = None
    context: str | None = None


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: bodies.Schema | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Struct):
    type: str


class OutputFormat(Struct):
    schema: bodies.Schema


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(bodies.Sampling, kw_only=True):
    messages: list[Message]
    system: str | list[ContentBlock] = ""
    stop_sequences: list[str] | None = None
    stream: bool = False
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place for it
    metadata: dict[str, Any] | None = None
    cache_salt: Any = None
    # These change nothing here.
    speed: Any = None
    inference_geo: Any = None
    cache_control: Any = None
    context_management: Any = None

    def as_chat(self) -> bodies.ChatBody:
        choice, config = self.tool_choice or ToolChoice(), self.output_config or OutputConfig()
        output = config.format or self.output_format
        is_off = self.thinking and self.thinking.type == "disabled"
        pieces = [*_system(self.system), *(p for each in self.messages for p in _pieces(each))]
        turns, named = as_turns(pieces), {"type": "function", "function": {"name": choice.name}}
        fields = self.given() | {
            "messages": turns,
            "stop": self.stop_sequences or self.stop,
            "stream": self.stream,
            "user": (self.metadata or {}).get("user_id"),
            "cache_salt": self.cache_salt,
            "tools": list(map(_function, self.tools)),
            "tool_choice": TOOL_CHOICES.get(choice.type, named),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": output and {"type": "json_schema", "schema": output.schema},
            "reasoning_effort": "none" if is_off else config.effort,
            "chat_template_kwargs": {"enable_thinking": not is_off} if self.thinking else None,
            "continue_final_message": bool(turns) and turns[-1]["role"] == "assistant",
        }
        return bodies.from_fields(fields, bodies.ChatBody)


def _blocks(content: str | list[ContentBlock] | None) -> list[ContentBlock]:
    return [ContentBlock("text", content)] if isinstance(content, str) else content or []


def _parts(*blocks: ContentBlock) -> Iterator[Json]:
    """Documents of text are written out. A chat refuses other parts, by their type."""
    headings: tuple[str | None, ...]
    for block in blocks:
        match block.type, block.source:
            case "search_result", str(address):
                headings, content = (block.title, address), block.content
            case "document", Source("text" | "content") as source:
                headings, content = (block.title, block.context), source.data or source.content
            case _:
                yield {"type": block.type, "text": block.text}
                continue
        yield from map(text_part, filter(None, headings))
        yield from _parts(*_blocks(content))


def _system(content: str | list[ContentBlock]) -> Iterator[Json]:
    for block in _blocks(content):
        if block.text is None:
            yield {"role": "system", "content": list(_parts(block))}
        elif text := BILLING_HEADER.sub("", block.text):
            yield {"role": "system", "content": [text_part(text)]}


def _pieces(message: Message) -> Iterator[Json]:
    for block in _blocks(message.content):
        match block.type:
            case "thinking" | "redacted_thinking":
                yield {"role": "assistant", "reasoning": [block.thinking]}
            case "tool_use":
                yield call_piece(block.id, block.name, block.input)
            case "tool_result":
                parts = list(_parts(*_blocks(block.content)))
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": parts}
            case _:
                yield {"role": message.role, "content": list(_parts(block))}


def _function(tool: Tool) -> Json:
    if tool.type not in (None, "custom"):
        raise ApiError(
            f"a tool of type {tool.type:.40} is not served; give its input_schema", "tools"
        )
    described = {"name": tool.name, "description": tool.description, "strict": tool.strict}
    return {"type": "function", "function": described | {"parameters": tool.input_schema}}

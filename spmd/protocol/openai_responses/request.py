"""A request to OpenAI's Responses API, as a chat. Nothing is stored between requests."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from spmd.protocol import bodies
from spmd.protocol.completions import Json
from spmd.protocol.errors import ApiError
from spmd.protocol.turns import as_turns, call_piece, text_part

STATELESS = "this server stores nothing; send the whole conversation as input"
# Tools that OpenAI's own servers run. Agents offer them by default, and can do without.
HOSTED_TOOLS = "web_search", "file_search", "code_interpreter", "image_generation"


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Item(Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Part] | None = None
    summary: list[Part] = []
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str = "{}"
    output: str | list[Part] | None = None


class Tool(Struct, omit_defaults=True):
    type: str
    name: str = ""
    description: str | None = None
    parameters: bodies.Schema | None = None
    strict: bool | None = None
    tools: "list[Tool]" = []  # of a namespace


class ToolChoice(Struct, omit_defaults=True):
    type: Literal["function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] | None = None
    tools: list[Tool] | None = None


class Format(Struct):
    type: str = "text"
    schema: bodies.Schema | None = None
    strict: bool | None = None


class Text(Struct):
    format: Format | None = None


class Reasoning(Struct):
    effort: str | None = None


class ResponsesBody(bodies.Sampling, kw_only=True):
    input: str | tuple[Item, ...] = ()
    instructions: str | None = None
    max_output_tokens: int | None = None
    stream: bool = False
    tools: tuple[Tool, ...] = ()
    tool_choice: str | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text | None = None
    reasoning: Reasoning | None = None
    user: Any = None
    safety_identifier: Any = None
    cache_salt: Any = None
    metadata: Any = None
    previous_response_id: str | None = None
    conversation: Any = None
    background: bool = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    # These change nothing here.
    include: Any = None
    max_tool_calls: Any = None  # of hosted tools
    stream_options: Any = None
    client_metadata: Any = None

    def functions(self) -> dict[str, tuple[Tool, str | None]]:
        """Returns each function and its namespace, by the name that the model knows it by."""
        found: dict[str, tuple[Tool, str | None]] = {}
        for outer in self.tools:
            namespace = outer.name if outer.type == "namespace" else None
            for tool in outer.tools if namespace else [outer]:
                if tool.type == "function":
                    found[_qualified(tool.name, namespace)] = tool, namespace
                elif not tool.type.startswith(HOSTED_TOOLS):
                    message = f"a tool of type {tool.type:.40} is not served; offer a function"
                    raise ApiError(message, "tools")
        return found

    def as_chat(self) -> bodies.ChatBody:
        for name in "previous_response_id", "conversation", "background":
            if getattr(self, name):
                raise ApiError(f"{name} is not supported: {STATELESS}", name)
        items = [Item(content=self.input)] if isinstance(self.input, str) else self.input
        system = [Item(role="system", content=self.instructions)] if self.instructions else []
        output = self.text and self.text.format
        fields = (
            self.given()
            | self._tool_fields()
            | {
                "messages": as_turns(map(_piece, [*system, *items])),
                "max_completion_tokens": self.max_output_tokens,
                "stream": self.stream,
                "user": self.user,
                "safety_identifier": self.safety_identifier,
                "cache_salt": self.cache_salt,
                "parallel_tool_calls": self.parallel_tool_calls,
                "response_format": output and _response_format(output),
                "reasoning_effort": self.reasoning and self.reasoning.effort,
            }
        )
        return bodies.from_fields(fields, bodies.ChatBody)

    def _tool_fields(self) -> Json:
        functions, choice = self.functions(), self.tool_choice
        if isinstance(choice, ToolChoice) and choice.type == "allowed_tools":
            names = {each.name for each in choice.tools or ()}
            functions = {
                name: (tool, namespace)
                for name, (tool, namespace) in functions.items()
                if names & {tool.name, namespace}
            }
            choice = choice.mode or "auto"
        return {
            "tools": [_function(name, tool) for name, (tool, _) in functions.items()],
            "tool_choice": choice
            if isinstance(choice, str)
            else _function(choice.name, Tool("function")),
        }


def _qualified(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def _function(name: str, tool: Tool) -> Json:
    described = {"name": name, "description": tool.description, "strict": tool.strict}
    return {"type": tool.type, "function": described | {"parameters": tool.parameters}}


def _response_format(format: Format) -> Json:
    schema = format.schema is not None and {"schema": format.schema, "strict": format.strict}
    return {"type": format.type, "json_schema": schema or None}


def _piece(item: Item) -> Json:
    match item.type:
        case "message":
            return {"role": item.role, "content": list(_parts(item.content))}
        case "reasoning":
            parts = _parts(item.content or item.summary)
            return {"role": "assistant", "reasoning": [each["text"] or "" for each in parts]}
        case "function_call":
            name = _qualified(item.name or "", item.namespace)
            return call_piece(item.call_id or "", name, item.arguments)
        case "function_call_output":
            content = list(_parts(item.output))
            return {"role": "tool", "tool_call_id": item.call_id, "content": content}
        case "item_reference":
            raise ApiError(f"an item cannot be referred to: {STATELESS}", "input")
    served = "messages, reasoning, function calls and their outputs are"
    raise ApiError(f"an item of type {item.type:.40} is not served; {served}", "input")


def _parts(content: str | list[Part] | None) -> Iterator[Json]:
    """A chat refuses parts that are not text, by their type."""
    for part in [Part("text", content)] if isinstance(content, str) else content or ():
        text = part.refusal if part.text is None else part.text
        yield {"type": part.type, "text": None} if text is None else text_part(text)

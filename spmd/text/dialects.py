"""The formats in which models write tool calls and reasoning, detected from the chat template."""

from typing import NamedTuple

THINKING = ("<think>", "</think>"), ("[THINK]", "[/THINK]")


class ToolCallFormat(NamedTuple):
    """A tool-call format: `start`, each call as head + name + middle + arguments + tail, `end`."""

    opener: str  # the marker that begins calls; if empty, they begin with a brace at the start
    start: str
    head: str
    middle: str
    tail: str
    between: str | None  # what separates calls; None if there can be only one
    end: str = ""

    def write(self, calls: list[tuple[str, str]]) -> str:
        each = (f"{self.head}{name}{self.middle}{args}{self.tail}" for name, args in calls)
        return self.start + (self.between or "").join(each) + self.end


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
TAGGED = ToolCallFormat(
    "<tool_call>", "", f"<tool_call>\n{_NAME}", _ARGUMENTS, "}\n</tool_call>", "\n"
)
GRANITE = ToolCallFormat("<|tool_call|>", "<|tool_call|>[", _NAME, _ARGUMENTS, "}", ", ", "]")
MISTRAL = ToolCallFormat("[TOOL_CALLS]", "[TOOL_CALLS][", _NAME, _ARGUMENTS, "}", ", ", "]")
MISTRAL_BARE = ToolCallFormat("[TOOL_CALLS]", "", "[TOOL_CALLS]", "[ARGS]", "", "")
LLAMA = ToolCallFormat("", "", _NAME, '", "parameters": ', "}", None)
CALL_MARKERS = "<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"


def find_dialect(template: str) -> ToolCallFormat | None:
    if "[TOOL_CALLS]" in template:
        return MISTRAL_BARE if "[ARGS]" in template else MISTRAL
    if "<|tool_call|>" in template:
        return GRANITE
    if "<tool_call>" in template:
        return None if "<function=" in template else TAGGED
    return LLAMA if "ipython" in template and '"parameters"' in template else None


class Thinking(NamedTuple):
    """The tags around a model's reasoning."""

    opener: str
    closer: str
    is_open: bool  # whether the prompt ends with the opener


def find_thinking(template: str, prompt_end: str) -> Thinking | None:
    """Returns the reasoning tags, or None if there are none or the prompt has closed them."""
    for opener, closer in THINKING:
        if opener in template or closer in template:
            is_open, is_closed = (prompt_end.rstrip().endswith(each) for each in (opener, closer))
            return None if is_closed else Thinking(opener, closer, is_open)
    return None

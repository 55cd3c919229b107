"""The formats in which models write tool calls and reasoning, detected from the chat template."""

from typing import NamedTuple


class ParameterTags(NamedTuple):
    """Arguments in XML: `key`, a name, `value`, the raw value within `padding`, `closer`, `gap`.

    Values other than strings are written as JSON.
    """

    key: str
    value: str
    closer: str
    gap: str = "\n"
    padding: str = ""
    json_value: str = ""  # replaces `value` for all but strings, where the tag gives the type
    has_python_literals: bool = False  # whether the template prints True, False and None


class ToolCallFormat(NamedTuple):
    """A tool-call format: `start`, each call as head + name + middle + arguments + tail, `end`."""

    opener: str  # the marker that begins calls; if empty, they begin with a brace at the start
    start: str
    head: str
    middle: str
    tail: str
    between: str | None  # what separates calls; None if there can be only one
    end: str = ""
    tags: ParameterTags | None = None  # without them, the arguments are a JSON object
    markers: tuple[str, ...] = ()  # control tokens of its own, which are never content
    quote: str = ""  # if given, the object's keys are bare, and its strings raw between these
    is_numbered: bool = False  # whether a colon and the call's number follow the name

    @property
    def has_bare_name(self) -> bool:
        """Whether the name stands between tags, and not within JSON."""
        return bool(self.tags or self.markers)

    @property
    def tokens(self) -> tuple[str, ...]:
        """The parts that a tokenizer may have as special tokens."""
        return self.markers or CALL_MARKERS

    def write(self, calls: list[tuple[str, str]]) -> str:
        each = (
            f"{self.head}{name}{f':{n}' * self.is_numbered}{self.middle}{args}{self.tail}"
            for n, (name, args) in enumerate(calls)
        )
        return self.start + (self.between or "").join(each) + self.end


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
TAGGED = ToolCallFormat(
    "<tool_call>", "", f"<tool_call>\n{_NAME}", _ARGUMENTS, "}\n</tool_call>", "\n"
)
# For a template with no format. One call at a time, since an untrained model may never stop.
GENERIC = TAGGED._replace(between=None)
GRANITE = ToolCallFormat("<|tool_call|>", "<|tool_call|>[", _NAME, _ARGUMENTS, "}", ", ", "]")
MISTRAL = ToolCallFormat("[TOOL_CALLS]", "[TOOL_CALLS][", _NAME, _ARGUMENTS, "}", ", ", "]")
MISTRAL_BARE = ToolCallFormat("[TOOL_CALLS]", "", "[TOOL_CALLS]", "[ARGS]", "", "")
LLAMA = ToolCallFormat("", "", _NAME, '", "parameters": ', "}", None)

QWEN_XML = ToolCallFormat(
    opener="<tool_call>",
    start="<tool_call>\n",
    head="<function=",
    middle=">\n",
    tail="</function>",
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    tags=ParameterTags("<parameter=", ">", "</parameter>", padding="\n", has_python_literals=True),
)
DSML = "\uff5cDSML\uff5c"


def _glm(gap: str) -> ToolCallFormat:
    tags = ParameterTags("<arg_key>", f"</arg_key>{gap}<arg_value>", "</arg_value>", gap)
    return ToolCallFormat("<tool_call>", "", "<tool_call>", gap, "</tool_call>", gap, "", tags)


def _invoke(block: str, prefix: str, value: str, json_value: str = "") -> ToolCallFormat:
    key, closer = f'<{prefix}parameter name="', f"</{prefix}parameter>"
    return ToolCallFormat(
        opener=f"<{block}>",
        start=f"<{block}>\n",
        head=f'<{prefix}invoke name="',
        middle='">\n',
        tail=f"</{prefix}invoke>",
        between="\n",
        end=f"\n</{block}>",
        tags=ParameterTags(key, value, closer, json_value=json_value),
    )


GLM_4_5, GLM_4_7 = _glm("\n"), _glm("")
MINIMAX = _invoke("minimax:tool_call", "", '">')
DEEPSEEK_V3_2, DEEPSEEK_V4 = (
    _invoke(DSML + block, DSML, '" string="true">', '" string="false">')
    for block in ("function_calls", "tool_calls")
)


def _section(start: str, head: str, middle: str, tail: str, end: str) -> ToolCallFormat:
    markers = start, head, middle, tail, end
    return ToolCallFormat(start, start, head, middle, tail, "", end, markers=markers)


DEEPSEEK_V3_1 = _section(
    *(
        f"<\uff5ctool_{name}\uff5c>".replace("_", "\u2581")
        for name in ("calls_begin", "call_begin", "sep", "call_end", "calls_end")
    )
)
DEEPSEEK_V3 = DEEPSEEK_V3_1._replace(  # and R1
    head=f"{DEEPSEEK_V3_1.head}function{DEEPSEEK_V3_1.middle}",
    middle="\n```json\n",
    tail=f"\n```{DEEPSEEK_V3_1.tail}",
    between="\n",
)
KIMI = _section(
    start="<|tool_calls_section_begin|>",
    head="<|tool_call_begin|>",
    middle="<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    end="<|tool_calls_section_end|>",
)._replace(head="<|tool_call_begin|>functions.", is_numbered=True)
GEMMA = ToolCallFormat(
    opener="<|tool_call>",
    start="",
    head="<|tool_call>call:",
    middle="",
    tail="<tool_call|>",
    between="",
    markers=("<|tool_call>", "<tool_call|>", '<|"|>'),
    quote='<|"|>',
)
# In Harmony an answer is a run of messages, each with a header that names a channel. A call is a
# message with a recipient, and a stop token ends it.
START, CHANNEL, CONSTRAIN, MESSAGE, END = (
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")
)
HARMONY = ToolCallFormat(
    opener=CHANNEL,
    start="",
    head=f"{CHANNEL}commentary to=functions.",
    middle=f" {CONSTRAIN}json{MESSAGE}",
    tail="",
    between=None,
    markers=(START, CHANNEL, CONSTRAIN, MESSAGE, END),
)
CALL_MARKERS = (
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<minimax:tool_call>", "</minimax:tool_call>", DSML),
)


def find_dialect(template: str) -> ToolCallFormat | None:
    if any(tag in template for tag in ("<function=", "<arg_key>", "invoke name=")):
        # Only the template can write earlier calls in XML.
        return _xml_dialect(template) if "tool_calls" in template else None
    if DEEPSEEK_V3.opener in template:
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V3_1
    for dialect in (KIMI, GEMMA):
        if dialect.opener in template:
            return dialect
    if HARMONY_THINKING.opener in template:
        return HARMONY
    if "[TOOL_CALLS]" in template:
        return MISTRAL_BARE if "[ARGS]" in template else MISTRAL
    if "<|tool_call|>" in template:
        return GRANITE
    if "<tool_call>" in template:
        return TAGGED
    return LLAMA if "ipython" in template and '"parameters"' in template else None


def _xml_dialect(template: str) -> ToolCallFormat | None:
    if DSML in template:
        return DEEPSEEK_V3_2 if "function_calls>" in template else DEEPSEEK_V4
    if "<minimax:tool_call>" in template:
        return MINIMAX
    if "<tool_call>" not in template:
        return None
    if "<arg_key>" in template:
        return GLM_4_5 if "</arg_key>\n" in template.replace("\\n", "\n") else GLM_4_7
    return QWEN_XML if "<parameter=" in template else None


class Thinking(NamedTuple):
    """The tags around a model's reasoning."""

    opener: str
    closer: str
    is_open: bool = False  # whether the prompt ends with the opener
    markers: tuple[str, ...] = ()  # control tokens of a format with channels, which no user sees

    @property
    def tokens(self) -> tuple[str, ...]:
        """The parts that a tokenizer may have as special tokens."""
        return self.markers or (self.opener, self.closer)


THINK = Thinking("<think>", "</think>")
HARMONY_THINKING = Thinking(f"{CHANNEL}analysis{MESSAGE}", END, markers=HARMONY.markers)
GEMMA_THINKING = Thinking(
    "<|channel>thought", "<channel|>", markers=("<|channel>", "<channel|>", *GEMMA.markers)
)


def find_thinking(template: str, prompt_end: str) -> Thinking | None:
    """Returns the reasoning tags, or None if there are none or the prompt has closed them.

    A model with channels may open one at any time.
    """
    for tags in (HARMONY_THINKING, GEMMA_THINKING, THINK, Thinking("[THINK]", "[/THINK]")):
        if tags.opener in template or (tags.closer in template and not tags.markers):
            is_open, is_closed = (prompt_end.rstrip().endswith(each) for each in tags[:2])
            return None if is_closed and not tags.markers else tags._replace(is_open=is_open)
    return None

"""Reasoning and tool calls, as models write them and however the text is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.io.text import dialects as d
from spmd.io.text.answer_parser import AnswerParser
from spmd.io.text.template import ChatTemplate
from spmd.server import bodies
from spmd.server.messages import template_message, template_tool
from support import jobs

THINK = d.Thinking("<think>", "</think>", is_open=False)
A, F = '{"x": "}\\"</tool_call>\\\\", "y": [{}]}', '{"name": "f", "arguments": '


def parse(text, thinking, dialect, size):
    parser, found = AnswerParser(thinking, dialect, {"f", "g"}), ["", "", []]
    parts = [p for at in range(0, len(text), size) for p in parser.feed(text[at : at + size])]
    for kind, piece in [*parts, *parser.feed("", is_final=True)]:
        if kind == "call":
            found[2].append([piece, ""])
        elif kind == "arguments":
            found[2][-1][1] += piece
        else:
            found[kind == "content"] += piece
    return found


@pytest.mark.parametrize(
    ("thinking", "dialect", "text", "expected"),
    [
        (None, None, " a <think> b\n", ["", " a <think> b\n", []]),
        (THINK, None, "<think>\nHm.\n</think>\n\nYes </think>", ["Hm.", "Yes </think>", []]),
        (THINK, None, "<thin", ["", "<thin", []]),
        (THINK._replace(is_open=True), None, "Cut </th", ["Cut </th", "", []]),
        (
            THINK,
            d.TAGGED,
            f"<think>a</think>So:\n<tool_call>\n{F}{A}}}\n</tool_call>\n<tool_call>{F}{{}}}}</tool_call>",
            ["a", "So:", [["f", A], ["f", "{}"]]],
        ),
        (None, d.TAGGED, "Use <tool_call> tags. ", ["", "Use <tool_call> tags. ", []]),
        (
            None,
            d.TAGGED,
            '<tool_call>{"arguments": {"a": 1}, "name": "g"}',
            ["", "", [["g", '{"a": 1}']]],
        ),
        (None, d.TAGGED, f'<tool_call>{F}{{"cut": ', ["", "", [["f", '{"cut": ']]]),
        (
            None,
            d.MISTRAL,
            f'[TOOL_CALLS] [{F}{A}, "id": "a1"}}, {F}{{}}}}]',
            ["", "", [["f", A], ["f", "{}"]]],
        ),
        (
            None,
            d.MISTRAL_BARE,
            f"[TOOL_CALLS]f[ARGS]{A}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{{}}",
            ["", "", [["f", A], ["g", "{}"]]],
        ),
        (None, d.GRANITE, f"<tool_call>[{F}{A}}}] Done.", ["", "Done.", [["f", A]]]),
        (
            None,
            d.LLAMA,
            f'{{"type": "function", "name": "g", "parameters": {A}}}',
            ["", "", [["g", A]]],
        ),
        (
            None,
            d.LLAMA,
            '{"name": "Ann", "parameters": {}}',
            ["", '{"name": "Ann", "parameters": {}}', []],
        ),
        (None, d.LLAMA, f"Like {F}{{}}}}", ["", f"Like {F}{{}}}}", []]),
    ],
)
def test_answers(thinking, dialect, text, expected):
    for size in (1, 2, 7, 1000):
        assert parse(text, thinking, dialect, size) == expected


values = st.recursive(
    st.text() | st.integers(), lambda inner: st.lists(inner, max_size=3), max_leaves=5
)


@given(
    st.sampled_from([d.TAGGED, d.GRANITE, d.MISTRAL, d.MISTRAL_BARE]),
    st.lists(
        st.dictionaries(st.text(), values, max_size=3).map(json.dumps), min_size=1, max_size=3
    ),
    st.integers(1, 9),
)
def test_written_calls_are_read_back(dialect, arguments, size):
    calls = [["f", each] for each in arguments]
    assert parse(dialect.write(calls), None, dialect, size) == ["", "", calls]


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", d.TAGGED),
        ("Qwen-Qwen3-0.6B", d.TAGGED),
        ("ibm-granite-granite-4.0", d.TAGGED),
        ("meta-llama-Llama-3.1-8B-Instruct", d.LLAMA),
        ("meta-llama-Llama-3.2-3B-Instruct", d.LLAMA),
        ("mistralai-Mistral-Nemo-Instruct-2407", d.MISTRAL),
        ("Mistral-Small-3.2-24B-Instruct-2506", d.MISTRAL_BARE),
    ],
)
def test_a_published_template_writes_what_is_parsed(name, dialect):
    path = jobs.PEERS / "llama.cpp" / "models" / "templates" / f"{name}.jinja"
    if not path.exists():
        pytest.skip("needs llama.cpp's folder of templates")
    call = bodies.ToolCall(bodies.CalledFunction("f", A), "call_0123456789")
    turns = [
        bodies.Message("user", "Go."),
        bodies.Message("assistant", tool_calls=[call]),
        bodies.Message("tool", "42", tool_call_id=call.id),
    ]
    template = ChatTemplate(path.read_text(), {"bos_token": "", "eos_token": ""})
    tools = {"tools": [template_tool(bodies.Function("f"))]}
    asked, whole = (template.render(list(map(template_message, turns[:n])), tools) for n in (1, 3))
    assert d.find_dialect(path.read_text()) == dialect and whole.startswith(asked)
    assert parse(whole[len(asked) :], THINK, dialect, 3)[2] == [["f", A]]

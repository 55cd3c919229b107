"""Reasoning and tool calls, as models write them and however the text is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spmd.protocol import bodies
from spmd.protocol.messages import render_leniently, template_message, template_tool
from spmd.text import dialects as d
from spmd.text.answer_parser import MAX_HELD, AnswerParser
from spmd.text.template import ChatTemplate
from spmd.text.text_reader import TextReader
from support.answers import parse, published_template

THINK = d.Thinking("<think>", "</think>", is_open=False)
A, F = '{"x": "}\\"</tool_call>\\\\", "y": [{}]}', '{"name": "f", "arguments": '
CALL = d.TAGGED.write([("f", "{}")])
WITH_OPENERS = [d.TAGGED, d.GRANITE, d.MISTRAL, d.MISTRAL_BARE]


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
        (None, d.TAGGED, f'<tool_call>{F}{{"cut": ', ["", f'<tool_call>{F}{{"cut": ', []]),
        (None, d.TAGGED, f"Before {CALL} after it", ["", "Before after it", [["f", "{}"]]]),
        (None, d.TAGGED, f"Before {CALL}after", ["", "Before after", [["f", "{}"]]]),
        (None, d.TAGGED, f"{CALL}\n[1] is it\n", ["", "[1] is it\n", [["f", "{}"]]]),
        (None, d.TAGGED, f"{CALL}\nAnd:\n{CALL}\n", ["", "And:", [["f", "{}"]] * 2]),
        (None, d.TAGGED, f"A <tool_call> tag. {CALL}", ["", "A <tool_call> tag.", [["f", "{}"]]]),
        (None, d.TAGGED, f"<tool_call>{F}{{}}}}}}\n</tool_call>", ["", "", [["f", "{}"]]]),
        (None, d.TAGGED, f"<tool_call>{F}{json.dumps(A)}}}", ["", "", [["f", A]]]),
        (None, d.TAGGED, f'<tool_call>{F}"no"}}', ["", f'<tool_call>{F}"no"}}', []]),
        (None, d.TAGGED, '<tool_call>{"name": "h"}', ["", "", [["h", "{}"]]]),
        (None, d.LLAMA, f"{F}{A}}}; {F}{{}}}} So.", ["", "So.", [["f", A], ["f", "{}"]]]),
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
    st.sampled_from(WITH_OPENERS),
    st.lists(
        st.dictionaries(st.text(), values, max_size=3).map(json.dumps), min_size=1, max_size=3
    ),
    st.integers(1, 9),
)
def test_written_calls_are_read_back(dialect, arguments, size):
    calls = [["f", each] for each in arguments]
    assert parse(dialect.write(calls), None, dialect, size) == ["", "", calls]


MARKUP = [*d.CALL_MARKERS, "<think>", "</think>", "<tool_", F, A, "{}", "f", *'{}[]",;\\ \n']
BROKEN = [
    *('{"a": "x}', '{"a": 1', '{"a": ', '{"a" 1}', '{"a": True}', '{"a": tru}', '{"a": 1,}'),
    *("{'a': 1}", '{"a": [1}', '{"a": "\\ud800"}', '{"a": "\\x"}', '{"a": "\n"}', "7"),
    '{"a": ' + "[" * 99 + "]" * 99 + "}",
]
sizes = st.lists(st.integers(1, 40), min_size=1, max_size=5)
strings = st.lists(st.sampled_from(MARKUP) | st.text(max_size=3), max_size=25).map("".join)
objects = st.dictionaries(strings, strings | values, max_size=2).map(json.dumps)
calls = st.lists(st.tuples(st.sampled_from("fg"), objects).map(list), min_size=1, max_size=2)
words = ["So", "é", "[1]", "{x}", "a,", ";", '"', "<b>", "a <tool_call> tag", "[TOOL_CALLS] is"]
prose = st.lists(st.sampled_from([*words, " ", "\n"]), max_size=5).map("".join)


@settings(max_examples=300)
@given(st.sampled_from([*WITH_OPENERS, d.LLAMA]), st.data(), sizes)
def test_any_text_parses_alike_however_it_is_cut(dialect, data, sizes):
    thinking = data.draw(st.sampled_from([None, THINK, THINK._replace(is_open=True)]))
    written = calls.map(dialect.write)
    cut = st.tuples(written, st.integers(0, 80)).map(lambda each: each[0][: each[1]])
    text = "".join(data.draw(st.lists(strings | written | cut, max_size=4)))
    whole = parse(text, thinking, dialect, len(text) + 1)
    assert parse(text, thinking, dialect, *sizes) == parse(text, thinking, dialect, 1) == whole
    assert all(
        isinstance(json.loads(arguments), dict)
        for _, arguments in whole[2]
        if len(arguments) <= MAX_HELD
    )
    assert thinking or whole[2] or whole[1] == text


@settings(max_examples=150)
@given(st.sampled_from(WITH_OPENERS), st.lists(st.tuples(prose, calls), max_size=3), prose, sizes)
def test_prose_and_calls_all_survive(dialect, turns, last, sizes):
    text = "".join(before + dialect.write(each) for before, each in turns) + last
    _, content, found = parse(text, None, dialect, *sizes)
    assert found == [call for _, each in turns for call in each]
    said = "".join(before for before, _ in turns) + last
    assert "".join(content.split()) == "".join(said.split())
    assert len(content.split()) >= len(said.split())  # no words have run together


@pytest.mark.parametrize("dialect", WITH_OPENERS)
def test_a_broken_call_is_content_and_spares_its_neighbours(dialect):
    first, last = ["f", A], ["g", '{"b": 2}']
    for arguments in BROKEN:
        for before in ([], [first]):
            text = dialect.write([*before, ("f", arguments), last])
            _, content, found = parse(text, None, dialect, 3)
            assert found == [*before, last] and arguments.strip() in content, text


@pytest.mark.parametrize("dialect", [*WITH_OPENERS, d.LLAMA])
def test_a_call_that_is_cut_off_is_not_reported(dialect):
    text = dialect.write([("f", A), ("g", '{"last": [1]}')])
    for end in range(text.index("last"), text.rindex("1]}") + 3):
        _, content, found = parse(text[:end], None, dialect, 5)
        assert found == [["f", A]] and content and text[:end].endswith(content)


@pytest.mark.parametrize("dialect", [*WITH_OPENERS, d.LLAMA])
def test_a_long_call_is_streamed(dialect):
    long = json.dumps({"a": "x\n" * MAX_HELD, "last": [{}]})
    text = dialect.write([("f", long), ("g", A)])
    for size in (1, 7, 9999):
        assert parse(text, None, dialect, size) == ["", "", [["f", long], ["g", A]]]
    parser = AnswerParser(None, dialect, {"f": {}})
    begun = long.partition("last")[0]
    assert parser.feed(text.partition("last")[0]) == [("call", "f"), ("arguments", begun)]
    assert not parser.feed("", is_final=True) and parser.is_in_call


@pytest.mark.parametrize("size", [1, 10**6])
@pytest.mark.parametrize(
    ("start", "unit"),
    [
        *(("", unit) for unit in (" ", "[TOOL_CALLS]", '[TOOL_CALLS]{"', f"[TOOL_CALLS][{F}")),
        *(("[TOOL_CALLS]", unit) for unit in (" ", "a", '{"a":', '[{"a": "')),
        *((f"[TOOL_CALLS][{F}{{}}}}", unit) for unit in (" ", "}", ", ", "{")),
        *((f'[TOOL_CALLS][{F}{{"a": "', unit) for unit in ("a", "{", '\\"', "[TOOL_CALLS]")),
    ],
)
def test_work_is_linear_in_the_text(monkeypatch, start, unit, size):
    counts, read = [], TextReader._read

    def counted(*arguments):
        counts[-1] += 1 + len(text := read(*arguments))
        return text

    monkeypatch.setattr(TextReader, "_read", counted)
    for length in (2000, 8000):
        counts.append(0)
        parse(start + unit * (length // len(unit)), THINK, d.MISTRAL, size)
    assert counts[1] < 5 * counts[0]


PUBLISHED = {
    "Qwen-Qwen2.5-7B-Instruct": d.TAGGED,
    "Qwen-Qwen3-0.6B": d.TAGGED,
    "ibm-granite-granite-4.0": d.TAGGED,
    "meta-llama-Llama-3.1-8B-Instruct": d.LLAMA,
    "meta-llama-Llama-3.2-3B-Instruct": d.LLAMA,
    "mistralai-Mistral-Nemo-Instruct-2407": d.MISTRAL,
    "Mistral-Small-3.2-24B-Instruct-2506": d.MISTRAL_BARE,
    "mistralai-Ministral-3-14B-Reasoning-2512": d.MISTRAL_BARE,
}


def published(name):
    """Returns a template's source, and a function that renders messages with it."""
    source = published_template(name)
    template = ChatTemplate(source, {"bos_token": "", "eos_token": ""})
    tools = {"tools": [template_tool(bodies.Function("f"))]}
    return source, lambda turns: render_leniently(
        lambda messages: template.render(messages, tools), list(map(template_message, turns))
    )


@pytest.mark.parametrize("name", [*PUBLISHED, "ibm-granite-granite-3.3-2B-Instruct"])
def test_a_published_template_takes_back_whatever_was_said(name):
    source, render = published(name)
    dialect = d.find_dialect(source)
    two = dialect.write([("f", '{"a": "Brest"}'), ("g", '{"a": "Cork"}')])
    broken = [dialect.write([("f", each)]) for each in BROKEN]
    for text in ["", "<think>Hm", two, f"{two} So.", f"So: {two}", two[:-25], *broken]:
        reasoning, content, found = parse(text, THINK, dialect, 9)
        calls = [
            bodies.ToolCall(bodies.CalledFunction(*each), str(n)) for n, each in enumerate(found)
        ]
        said = bodies.Message("assistant", content, reasoning_content=reasoning, tool_calls=calls)
        results = [bodies.Message("tool", "42", tool_call_id=call.id) for call in calls]
        user = bodies.Message("user", "Go.")
        prompt = render([user, said, *(results or [user])])
        if "tool_calls" in source:  # or else the server writes them into the content
            assert all(arguments in prompt for _, arguments in found)


@pytest.mark.parametrize(("name", "dialect"), PUBLISHED.items())
def test_a_published_template_writes_what_is_parsed(name, dialect):
    source, render = published(name)
    call = bodies.ToolCall(bodies.CalledFunction("f", A), "call_0123456789")
    turns = [
        bodies.Message("user", "Go."),
        bodies.Message("assistant", tool_calls=[call]),
        bodies.Message("tool", "42", tool_call_id=call.id),
    ]
    asked, whole = render(turns[:1]), render(turns)
    assert d.find_dialect(source) == dialect and whole.startswith(asked)
    assert parse(whole[len(asked) :], THINK, dialect, 3)[2] == [["f", A]]

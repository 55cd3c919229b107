"""Tool calls in XML: their types, their streaming, and their way back through real templates."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spmd.protocol import bodies
from spmd.protocol.messages import render_leniently, template_message, template_tool
from spmd.text import dialects as d
from spmd.text.answer_parser import AnswerParser
from spmd.text.template import ChatTemplate
from spmd.text.text_reader import TextReader
from support.answers import XML_DIALECTS, parse, published_template, xml

QWEN, OPEN = d.QWEN_XML, d.Thinking("<think>", "</think>", is_open=True)
STRING, INTEGER, NULL = ({"type": each} for each in ("string", "integer", "null"))
DEFINITIONS = {"n": INTEGER, "a/b": NULL, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, INTEGER]}}
DEFINITIONS |= {f"x{n}": {"anyOf": [{"$ref": f"#/$defs/x{n + 1}"}] * 2} for n in range(40)}
TYPED = {"s": STRING, "i": INTEGER, "x": {"type": "number"}, "b": {"type": "boolean"}}
TYPED |= {"n": {"type": ["integer", "null"]}, "l": {"type": "array"}, "o": {"type": "object"}}
TOOLS = {"f": {"properties": TYPED, "additionalProperties": False}, "g": {}}
CALL, FOUND = xml(QWEN, ("f", {"i": "1"})), ["f", '{"i": 1}']
dialects = st.sampled_from(list(XML_DIALECTS.values()))
sizes = st.lists(st.integers(1, 40), min_size=1, max_size=5)


@pytest.mark.parametrize(
    ("schema", "values", "strings"),
    [
        (STRING, {}, ["123", "null", "True", '"a"', "[1]", "", "\n a\n\n", 'é\\n"\t']),
        (INTEGER, {"-12": -12, " 7\n": 7, "9" * 30: int("9" * 30)}, ["1.5", "07", "", "1, 2"]),
        ({"type": "number"}, {"1": 1, "-2.5e3": -2500.0}, ["NaN", "1e999", "true", "1 m"]),
        ({"type": "boolean"}, {"true": True, "True": True, "False": False}, ["1", "yes"]),
        (NULL, {"null": None, "None": None}, ["0"]),
        ({"type": "array"}, {'[1,\n "é"]': [1, "é"]}, ["[1,", "{}", "[" * 99 + "]" * 99]),
        ({"type": "object"}, {'{"a": null}': {"a": None}}, ["{'a': 1}", '{"a": "\\ud800"}']),
        ({"type": ["string", "null"]}, {"None": None}, ["12", " null", "None of it " * 9]),
        ({"type": "string", "nullable": True}, {"null": None}, ["1"]),
        ({"anyOf": [STRING, INTEGER]}, {"12": 12}, ["1.5", "12 ", "true", "1" * 50]),
        ({"oneOf": [STRING, {"type": "array"}]}, {str([1] * 50): [1] * 50}, ["[a]" * 50, "1"]),
        ({"enum": ["1", 2, None]}, {"2": 2, "None": None}, ["1", "3"]),
        ({"const": 3}, {"3": 3}, ["true"]),
        ({"allOf": [{"type": ["string", "number"]}, STRING]}, {}, ["1"]),
        ({"$ref": "#/$defs/n"}, {"1": 1}, ["null"]),
        ({"$ref": "#/$defs/a~1b"}, {"null": None}, ["1"]),
        ({"$ref": "#/$defs/loop"}, {"1": 1}, ["null"]),
        ({"$ref": "#/$defs/x0"}, {"1": 1}, ["a"]),
        ({}, {"1": 1, "{}": {}, "False": False}, ["a", '"a"']),
        ({"type": 5, "anyOf": 5, "enum": 5, "$ref": 5}, {"1": 1}, ["a"]),
    ],
)
def test_values_are_typed_by_the_schema_and_are_otherwise_strings(schema, values, strings):
    tools = {"f": {"properties": {"a": schema}, "$defs": DEFINITIONS}}
    for text, value in (values | {each: each for each in strings}).items():
        for size in (1, 1000):
            ((_, found),) = parse(xml(QWEN, ("f", {"a": text})), None, QWEN, size, tools=tools)[2]
            assert repr(json.loads(found)) == repr({"a": value})


def test_parameters_and_tools_that_are_not_listed():
    tools = TOOLS | {"h": {"additionalProperties": NULL}}
    tools["k"] = {"$ref": "#/$defs/k", "$defs": {"k": {"properties": {"a": STRING}}}}
    text = xml(QWEN, *((name, {"a": "null"}) for name in "fghkz"))
    found = parse(text, None, QWEN, 7, tools=tools)[2]
    assert [json.loads(each)["a"] for _, each in found] == ["null", None, None, "null", "null"]


def test_deepseeks_tag_gives_the_type():
    text = xml(d.DEEPSEEK_V4, ("f", {"i": "1", "s": b"1", "l": b"[1"}))
    found = parse(text, None, d.DEEPSEEK_V4, 3, tools=TOOLS)[2]
    assert found == [["f", '{"i": "1", "s": 1, "l": "[1"}']]


PROSE = "A <tool_call> tag, <function=z>\n</function> and <function=f> in #include <functional>\n"
TAGS = "a</parameter>b\n</parameter>\n</parameter>\nc\n</function>\n</tool_call> <parameter=i>\n"


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (None, f"So:\n\n{CALL}\n{CALL}\n", ["", "So:", [FOUND] * 2]),
        (None, f"A {CALL} b\n{CALL}c", ["", "A b\nc", [FOUND] * 2]),
        (None, PROSE, ["", PROSE, []]),
        (None, xml(QWEN, ("g", {})), ["", "", [["g", "{}"]]]),
        (None, xml(QWEN, ("f", {"s": TAGS})), ["", "", [["f", json.dumps({"s": TAGS})]]]),
        # What models get wrong.
        (None, CALL.replace("\n", ""), ["", "", [FOUND]]),
        *(
            (None, CALL.replace(tag, ""), ["", "", [FOUND]])
            for tag in ("<tool_call>", "</parameter>\n", "</function>", "</tool_call>")
        ),
        (None, f"{CALL}{CALL}".replace("</tool_call><tool_call>", ""), ["", "", [FOUND] * 2]),
        # Cut off.
        (None, "So <tool_call>\n<function=f", ["", "So <tool_call>\n<function=f", []]),
        (None, CALL[: CALL.index("</function>")], ["", "", [["f", '{"i": 1']]]),
        (None, CALL[: CALL.index("\n</parameter>")], ["", "", [["f", '{"i": "1']]]),
        # A call ends the reasoning, and a mere mention does not.
        (OPEN, f"Hm.\n</think>\n\n{CALL}", ["Hm.", "", [FOUND]]),
        (OPEN, f"Hm.\n\n{CALL}\n{CALL}\n</think>\n\nSo.", ["Hm.", "So.", [FOUND] * 2]),
        (OPEN, f"{PROSE}</think>So.", [PROSE.strip(), "So.", []]),
        (OPEN, xml(QWEN, ("z", {})), [xml(QWEN, ("z", {})), "", []]),
        (OPEN, xml(QWEN, ("f", {"s": "</think>"})), ["", "", [["f", '{"s": "</think>"}']]]),
    ],
)
def test_answers(thinking, text, expected):
    for size in (1, 2, 7, 1000):
        assert parse(text, thinking, QWEN, size, tools=TOOLS) == expected


@pytest.mark.parametrize("dialect", XML_DIALECTS.values(), ids=XML_DIALECTS)
@pytest.mark.parametrize("schema", [STRING, {"anyOf": [STRING, NULL]}, {}])
def test_a_string_is_sent_as_it_is_written(dialect, schema):
    content = 'None of <b>"this"</b> waits.\n' * 20
    text, sent = xml(dialect, ("f", {"a": content})), ""
    parser = AnswerParser(None, dialect, {"f": {"properties": {"a": schema}}})
    for n, character in enumerate(text):
        sent += "".join(part.text for part in parser.feed(character) if part.kind == "arguments")
        if 45 < (written := n + 1 - text.index(content)) <= len(content):
            assert json.loads(sent + '"}')["a"] in [content[: written - lag] for lag in range(4)]
    assert json.loads(sent) == {"a": content}


@pytest.mark.parametrize("dialect", XML_DIALECTS.values(), ids=XML_DIALECTS)
def test_a_call_that_is_cut_off_is_never_valid_json(dialect):
    text = xml(dialect, ("f", {"s": 'a"}', "o": b'{"a": 1}', "i": b"12"}))
    for end in range(text.index('a"}'), text.rindex(dialect.tail) + len(dialect.tail)):
        ((_, arguments),) = parse(text[:end], None, dialect, 5, tools=TOOLS)[2]
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)


def markup(dialect):
    tags = [each for each in (*dialect[:7], *dialect.tags[:6]) if each]
    words = [*tags, "</think>", "True", "[1]", *'fsil1<>"\\ \n']
    return st.lists(st.sampled_from(words) | st.text(max_size=3), max_size=12).map("".join)


@settings(max_examples=200)
@given(dialects, st.sampled_from([None, OPEN]), st.data(), sizes)
def test_any_text_parses_alike_however_it_is_cut(dialect, thinking, data, sizes):
    values = st.dictionaries(st.sampled_from("silz"), markup(dialect), max_size=2)
    written = st.tuples(st.sampled_from("fgz"), values).map(lambda call: xml(dialect, call))
    cut = st.tuples(written, st.integers(0, 120)).map(lambda each: each[0][: each[1]])
    text = "".join(data.draw(st.lists(markup(dialect) | written | cut, max_size=4)))
    whole = parse(text, thinking, dialect, len(text) + 1, tools=TOOLS)
    for each in (sizes, [1]):
        assert parse(text, thinking, dialect, *each, tools=TOOLS) == whole
    assert thinking or whole[2] or whole[1] == text
    parser = AnswerParser(thinking, dialect, TOOLS)
    parser.feed(text, is_final=True)
    finished = whole[2][: parser.calls - parser.is_in_call]
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in finished)


@pytest.mark.parametrize("size", [1, 10**6])
@pytest.mark.parametrize("start", ["", "<function=f>", "<function=f><parameter=l>"])
def test_work_is_linear_in_the_text(monkeypatch, start, size):
    counts, read = [], TextReader._read

    def counted(*arguments):
        counts[-1] += 1 + len(text := read(*arguments))
        return text

    monkeypatch.setattr(TextReader, "_read", counted)
    for unit in ("\n", "a", "<tool_call> ", "</parameter><parameter=", "</function>\n"):
        for length in (1000, 4000):
            counts.append(0)
            parse(start + unit * (length // len(unit)), None, QWEN, size, tools=TOOLS)
        assert counts[-1] < 5.5 * counts[-2], unit


PUBLISHED = {
    "Qwen3.5-4B": QWEN,
    "Qwen3-Coder": QWEN,
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": QWEN,
    "StepFun3.5-Flash": QWEN,
    "GLM-4.6": d.GLM_4_5,
    "GLM-4.7-Flash": d.GLM_4_7,
    "MiniMax-M2": d.MINIMAX,
    "deepseek-ai-DeepSeek-V3.2": d.DEEPSEEK_V3_2,
    "deepseek-ai-DeepSeek-V4": d.DEEPSEEK_V4,
}
USER = bodies.Message("user", "Go.")
texts = st.lists(st.sampled_from([*'a1é<>"\\ \n', "null", "<tool_call>", "</b>"])).map("".join)
typed = {"s": texts, "i": st.integers(), "x": st.floats(-1e30, 1e30), "b": st.booleans()}
typed |= {"n": st.none(), "l": st.lists(texts | st.booleans(), max_size=2)}
typed |= {"o": st.dictionaries(texts, st.none(), max_size=2)}


def renderer(name, **variables):
    template = ChatTemplate(published_template(name), {"bos_token": "", "eos_token": ""})
    variables["tools"] = [template_tool(bodies.Function("f", None, TOOLS["f"]))]
    return lambda *turns, **more: render_leniently(
        lambda messages: template.render(messages, variables | more),
        list(map(template_message, turns)),
    )


def message(reasoning, content, calls):
    called = [bodies.ToolCall(bodies.CalledFunction(*each)) for each in calls]
    return bodies.Message("assistant", content, reasoning_content=reasoning, tool_calls=called)


@pytest.mark.parametrize(("name", "dialect"), PUBLISHED.items())
def test_calls_come_back_through_a_published_template(name, dialect):
    render = renderer(name, add_generation_prompt=False)
    assert d.find_dialect(published_template(name)) == dialect

    def written(calls):
        text = render(USER, message("", "MARK", calls)).partition("MARK")[2]
        closer = (dialect.tail + dialect.end).split()[-1]
        return text[: text.rindex(closer) + len(closer)].lstrip()

    @settings(max_examples=15)
    @given(st.lists(st.fixed_dictionaries({}, optional=typed), min_size=1, max_size=2), sizes)
    def check(arguments, sizes):
        text = written([("f", json.dumps(each)) for each in arguments])
        _, content, found = parse(text, None, dialect, *sizes, tools=TOOLS)
        assert not content and repr([json.loads(each) for _, each in found]) == repr(arguments)
        assert written(found) == text

    check()
    # The grammar is made from the table, so that must have the template's white space too.
    assert written([("f", '{"s": "a", "i": 1}')]) == xml(dialect, ("f", {"s": "a", "i": b"1"}))
    assert "cut off" in written([("f", '{"s": "cut off')])


@pytest.mark.parametrize("thinks", [True, False])
def test_qwen_3_5_gets_its_own_answer_back(thinks):
    render = renderer("Qwen3.5-4B", enable_thinking=thinks)
    prompt = render(USER)
    calls = xml(QWEN, ("f", {"s": "\n12\n", "b": "True", "l": '["é", null]'}), ("f", {"n": "None"}))
    answer = "Hm.\n</think>\n\n" * thinks + f"So:\n\n{calls}"
    thinking = d.find_thinking(published_template("Qwen3.5-4B"), prompt)
    found = parse(answer, thinking, QWEN, 3, tools=TOOLS)
    assert found[:2] == ["Hm." * thinks, "So:"]
    following = render(USER, message(*found), bodies.Message("tool", "42"))
    assert following.startswith(f"{prompt}{answer}<|im_end|>")


@pytest.mark.parametrize("name", ["MiniMax-M3", "ByteDance-Seed-OSS"])
def test_other_tags_are_not_mistaken_for_these(name):
    assert d.find_dialect(published_template(name)) is None

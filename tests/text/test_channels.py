"""The reasoning and calls of gpt-oss, Gemma 4, DeepSeek and Kimi: parsed, enforced, given back."""

import json
import zlib
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spmd.engine.prompts import Prompts
from spmd.protocol import bodies
from spmd.protocol.messages import for_template, template_message, template_tool
from spmd.sampling.grammar import GrammarCompiler
from spmd.text import dialects as d
from spmd.text.output_format import OutputFormat, Tool
from spmd.text.stream import TextStream, without_reasoning
from spmd.text.template import ChatTemplate
from spmd.text.tokenizer import Tokenizer
from support import tiny
from support.answers import parse, published_template

STOP, Q = 258, d.GEMMA.quote
HARMONY, GEMMA = (d.HARMONY_THINKING, d.HARMONY), (d.GEMMA_THINKING, d.GEMMA)
NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel|>final<|message|>"
THOUGHT = "<|channel>thought\nHm.\n<channel|>"
PUBLISHED = {  # with the token that ends a turn of calls
    "openai-gpt-oss-120b": (d.HARMONY, "<|call|>"),
    "google-gemma-4-31B-it": (d.GEMMA, "<|tool_response>"),
    "deepseek-ai-DeepSeek-V3.1": (d.DEEPSEEK_V3_1, "<\uff5cend"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": (d.DEEPSEEK_V3, "<\uff5cend"),
    "moonshotai-Kimi-K2": (d.KIMI, "<|im_end|>"),
}
USER = bodies.Message("user", "Go.")
sizes = st.lists(st.integers(1, 9), min_size=1, max_size=4)
texts = st.lists(st.sampled_from([*'aé<>"\\ \n{}:,', "null", "<|", "```"])).map("".join)
keys = st.sampled_from(["a", "ab", "b c", "x-y", "é"])
values = st.recursive(
    texts | st.integers(-999, 999) | st.booleans() | st.just(1.5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=4,
)


@cache
def compiler(markers):
    inner = tiny.byte_tokenizer()
    inner.add_special_tokens(list(markers))
    tokenizer = Tokenizer(inner.to_str())
    return tokenizer, GrammarCompiler(tokenizer, [STOP])


def passes(output, text, has_tokens=True):
    tokenizer, grammars = compiler(output.markers * has_tokens)
    grammar = grammars.start(output)
    for token in [*tokenizer.encode(text), STOP]:
        mask = bytearray(zlib.decompress(grammar.allowed([])))
        if not np.unpackbits(mask, bitorder="little")[token]:
            return False
        grammar.accept(token)
    return not grammar.problem


def render(name, *turns, is_adapted=True):
    source, tools = published_template(name), [template_tool(bodies.Function("f", "Finds."))]
    messages = list(map(template_message, turns))
    if is_adapted:
        messages = for_template(source, messages, tools, compiler(())[0])
    return ChatTemplate(source, {"bos_token": ""}).render(messages, {"tools": tools})


def turn(arguments, content="", reasoning=None):
    """An assistant's calls of `f`, and their results."""
    calls = [
        bodies.ToolCall(bodies.CalledFunction("f", each), str(n))
        for n, each in enumerate(arguments)
    ]
    said = bodies.Message("assistant", content, reasoning_content=reasoning, tool_calls=calls)
    return [said, *(bodies.Message("tool", f"Result{c.id}", tool_call_id=c.id) for c in calls)]


@pytest.mark.parametrize(
    ("format", "text", "expected"),
    [
        (HARMONY, f"{ANALYSIS}{FINAL}Yes to=f", ["Hm.", "Yes to=f", []]),
        (HARMONY, f"{ANALYSIS}{ANALYSIS}<|channel|>fin", ["Hm.\n\nHm.", "", []]),
        (HARMONY, "<|channel|>final <|constrain|>JSON<|message|>1<|end|>", ["", "1", []]),
        (HARMONY, " to=functions.f<|channel|>analysis<|message|>{}", ["", "", [["f", "{}"]]]),
        (HARMONY, "<|channel|>analysis to=python code<|message|>1+1", ["1+1", "", []]),
        (
            HARMONY,
            f"{ANALYSIS}<|channel|>commentary<|message|>So:{NEXT}" + d.HARMONY.write([("g", "{}")]),
            ["Hm.", "So:", [["g", "{}"]]],
        ),
        (GEMMA, f"{THOUGHT}Yes<channel|>", ["Hm.", "Yes", []]),
        (GEMMA, "Yes<|channel>thought\n<channel|>", ["", "Yes", []]),
        (
            GEMMA,
            "<|channel>thought\nHm." + d.GEMMA.write([("f", f"{{'a': None, {Q}:{Q}:\"b\"}}")]),
            ["Hm.", "", [["f", '{"a": null, ":": "b"}']]],
        ),
        (GEMMA, f"<|tool_call>call:f{{a:{Q}cut", ["", "", [["f", '{"a": "cut']]]),
        (
            (None, d.KIMI),
            d.KIMI.write([("f", "{'a'}"), ("g", "{}")]),
            ["", "", [["f", "{'a'}"], ["g", "{}"]]],
        ),
    ],
)
def test_what_models_write(format, text, expected):
    for size in (1, 2, 7, 999):
        assert parse(text, *format, size) == expected


@pytest.mark.parametrize("format", [HARMONY, GEMMA, (d.THINK, d.KIMI), (None, d.DEEPSEEK_V3)])
@settings(max_examples=40)
@given(st.data(), sizes)
def test_cuts_change_nothing_and_no_marker_is_shown(format, data, sizes):
    thinking, dialect = format
    markers = [*dialect.markers, *(thinking.markers if thinking else ())]
    call = dialect.write([("f", "\0")]).split("\0")
    pieces = [*markers, *call, *call, *'{}[]":,a1 \n\\', *(thinking or ())[:2]]
    text = "".join(data.draw(st.lists(st.sampled_from(pieces), max_size=20)))
    found = parse(text, *format, *sizes)
    assert found == parse(text, *format, 999)
    assert not any(marker in found[0] + found[1] for marker in markers)


@pytest.mark.parametrize("name", PUBLISHED)
@settings(max_examples=15)
@given(st.lists(st.dictionaries(keys, values, max_size=3), min_size=1, max_size=2), sizes)
def test_a_template_writes_what_is_parsed_and_enforced(name, arguments, sizes):
    dialect, stop = PUBLISHED[name]
    arguments = arguments if dialect.between is not None else arguments[:1]
    whole = render(name, USER, *turn(arguments), is_adapted=False)
    start = whole.index(" to=functions" if dialect == d.HARMONY else dialect.opener)
    text = whole[start : whole.index(stop, start)]
    thinking = d.find_thinking(published_template(name), "")
    assert d.find_dialect(published_template(name)) == dialect
    reasoning, content, found = parse(text, thinking, dialect, *sizes)
    assert not reasoning + content and [json.loads(each) for _, each in found] == arguments
    assert text + stop in render(name, USER, *turn([each for _, each in found]))
    output = OutputFormat(thinking, None, dialect, [Tool("f", {}, True)], must_call=True)
    assert passes(output, text)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_template_shows_the_tools_and_every_call_and_result(name):
    prompt = render(name, USER, *turn([{"a": "Brest"}, {"a": "Cork"}], "So:", "Hm."))
    assert all(each in prompt for each in ("Finds.", "So:", "Brest", "Cork", "Result0", "Result1"))
    assert ("Hm." in prompt) == (PUBLISHED[name][0] in (d.HARMONY, d.GEMMA))
    assert not prompt.endswith("<turn|>\n")


def test_deepseek_sees_its_tools_as_its_model_card_lists_them():
    prompt = render("deepseek-ai-DeepSeek-V3.1", USER).replace("\uff5c", "|").replace("\u2581", "_")
    assert "\n\n### f\nDescription: Finds.\n\nParameters: {" in prompt
    assert "}\n\nIMPORTANT: ALWAYS adhere to this exact format for tool use:\n<|tool_" in prompt
    assert "<|tool_call_end|>{additional_tool_calls}<|tool_calls_end|>\n\nWhere:\n- " in prompt
    assert "directly without separators or spaces<|User|>" in prompt


def test_kimi_sees_ids_of_its_own_form():
    turns = [USER, *turn([{}, {}]), *turn([{}])]
    assert render("moonshotai-Kimi-K2", *turns).count("functions.f:0") == 4
    messages = for_template(d.KIMI.opener, list(map(template_message, turns)), [], None)
    assert messages[-1]["tool_call_id"] == messages[-2]["tool_calls"][0]["id"] == "functions.f:2"


TREE = {
    "properties": {
        "n": {"type": "integer", "maximum": 5},
        "s": {"enum": ["x", None]},
        "l": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
    },
    "type": "object",
    "required": ["n"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("has_tokens", [True, False])
def test_gemmas_syntax_follows_the_schema(has_tokens):
    output = OutputFormat(d.GEMMA_THINKING, None, d.GEMMA, [Tool("f", TREE, True)])
    good = ["{n:1}", f"{{s:{Q}x{Q},n:-1}}", "{l:[{n:1},{l:[],n:2}],n:3,s:null}"]
    bad = ["{}", "{n:6}", "{n:1,}", "{n:1,n:1}", "{n:1,z:1}", f"{{n:1,s:{Q}y{Q}}}", '{"n":1}']
    bad += ["{n:1,l:[{}]}", "{n:1,l:[{n:1},{n:1},{n:1}]}"]
    for before in ("", "So:", THOUGHT):
        calls = {each: before + d.GEMMA.write([("f", each)]) for each in good + bad}
        assert [each for each in calls if passes(output, calls[each], has_tokens)] == good


@pytest.mark.parametrize(
    ("format", "before"),
    [
        (HARMONY, ANALYSIS),
        (GEMMA, THOUGHT),
        *(((d.THINK, each), "<think>Hm.</think>") for each in (d.KIMI, d.DEEPSEEK_V3)),
    ],
)
def test_a_schema_or_a_call_follows_the_reasoning(format, before):
    thinking, dialect = format
    answer = before + FINAL * (format == HARMONY)
    output = OutputFormat(thinking, {"type": "integer"})
    assert passes(output, f"{answer}12") and not passes(output, f"{answer}x")
    output = OutputFormat(thinking, None, dialect, [Tool("f", TREE, True)])
    assert passes(output, f"{answer}Yes.")
    output, key = output._replace(must_call=True), "n:" if dialect.quote else '"n": '
    calls = [dialect.write([(name, f"{{{key}{n}}}")]) for name, n in ("f1", "f6", "g1")]
    assert [passes(output, before + each) for each in calls] == [True, False, False]
    assert not passes(output, f"{answer}Yes.")


@pytest.mark.parametrize(("format", "before"), [(HARMONY, ANALYSIS + FINAL), (GEMMA, THOUGHT)])
def test_plain_text_has_think_tags_and_stops_pass_over_channels(format, before):
    thinking = format[0]
    tokenizer = compiler(thinking.markers)[0]

    def shown(markers):
        stream, text = TextStream(tokenizer, ["a", "."], (), markers, thinking), ""
        for id in tokenizer.encode(f"{before}Yes. No"):
            text += "" if stream.stopped else stream.push(id)
        return text + stream.finish()

    assert shown(thinking.markers) == f"{before}Yes"
    assert shown(()) == "<think>\nHm.\n</think>\n\nYes"
    assert without_reasoning(shown(())) == "Yes"


@pytest.mark.parametrize("name", ["openai-gpt-oss-120b", "google-gemma-4-31B-it"])
def test_a_chats_history_has_no_think_tags(name):
    text = SimpleNamespace(chat_template=published_template(name), named_tokens={})
    manifest = SimpleNamespace(
        read_tokenizer=lambda: compiler(())[0].json, spec=None, header=SimpleNamespace(text=text)
    )
    prompts, user = Prompts(manifest, 4096), template_message(USER)
    tagged, plain = (
        prompts.encode_chat([user, {"role": "assistant", "content": each}, user], {})
        for each in ("<think>\nHm.\n</think>\n\nYes", "Yes")
    )
    assert tagged == plain

"""Tool calls in XML under a grammar: what it lets through must parse, and match the schema."""

import json
import zlib

import jsonschema
import numpy as np
import pytest
from tokenizers import AddedToken

from spmd.errors import UserError
from spmd.sampling.grammar import GrammarCompiler
from spmd.text import dialects as d
from spmd.text.output_format import OutputFormat, Tool
from spmd.text.tokenizer import Tokenizer
from support import tiny
from support.answers import XML_DIALECTS, parse, xml

STOP, QWEN = 258, d.QWEN_XML
OPEN = d.Thinking("<think>", "</think>", is_open=True)
STRING, SMALL = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 99}
LIST = {"type": "array", "items": {"$ref": "#/$defs/small"}, "maxItems": 2}


def closed(properties, *required):
    schema = {"properties": properties, "required": [*required], "additionalProperties": False}
    return schema | {"$defs": {"small": SMALL, "list": LIST}}


class Model:
    def __init__(self, markers="added"):
        inner = tiny.byte_tokenizer()
        tokens = {"text": (), "added": (*OPEN[:2], "<tool_call>", "</tool_call>")}
        added = tokens.get(markers, (*OPEN[:2], *d.CALL_MARKERS))
        inner.add_tokens([AddedToken(each, special=markers == "special") for each in added])
        self.tokenizer = Tokenizer(inner.to_str())
        self.grammars = GrammarCompiler(self.tokenizer, [STOP])

    def passes(self, output, text):
        grammar = self.grammars.start(output)
        for token in [*self.tokenizer.encode(text), STOP]:
            if token not in allowed(grammar):
                return False
            grammar.accept(token)
        return not grammar.problem

    def sample(self, output, seed):
        """Any text that the grammar allows, with a taste for markup."""
        grammar, tokens, random = self.grammars.start(output), [], np.random.default_rng(seed)
        weights = np.ones(self.tokenizer.size)
        weights[[*self.tokenizer.encode('<>/\n"[]{}1-'), *range(STOP, len(weights))]] = 30
        while STOP not in tokens[-1:]:
            options = allowed(grammar)
            tokens.append(int(random.choice(options, p=weights[options] / weights[options].sum())))
            grammar.accept(tokens[-1])
        assert not grammar.problem
        return self.tokenizer.decode(tokens[:-1], keeps_special=True)


def allowed(grammar):
    mask = bytearray(zlib.decompress(grammar.allowed([])))
    return np.flatnonzero(np.unpackbits(mask, bitorder="little"))


def forced(schema, is_strict=True, dialect=QWEN):
    return OutputFormat(None, None, dialect, [Tool("f", schema, is_strict)], must_call=True)


@pytest.mark.parametrize("markers", ["text", "added", "special"])
@pytest.mark.parametrize("dialect", XML_DIALECTS.values(), ids=XML_DIALECTS)
def test_the_shape_of_an_answer(dialect, markers):
    tools = [Tool("f", closed({"s": STRING, "sn": SMALL}, "s"), True), Tool("fg", closed({}), True)]
    first = ("f", {"sn": b"1", "s": 'a\n<b>"</b>\n'})
    one, two = xml(dialect, first), xml(dialect, first, ("fg", {}), ("f", {"s": ""}))
    wrong = [{}, {"sn": b"1"}, {"s": "", "sn": b"100"}, {"s": "", "z": ""}]
    bad = [*(xml(dialect, ("f", each)) for each in wrong), xml(dialect, ("z", {})), one[:-1]]
    bad += [one.replace("sn", "s"), f"{one} So."]
    model, free = Model(markers), OutputFormat(None, None, dialect, tools)
    for output, good, worse in [
        (free, [one, two, "So <b", f"So <\n\n{two}"], [*bad, f"So {bad[0]}"]),
        (free._replace(must_call=True, one_call=True), [one], [two, "So.", f"So {one}"]),
        (
            free._replace(thinking=OPEN, must_call=True),
            [f"Hm <\n</think>\n\n{two}", f"</think>{one}", f"Hm.\n{one}"],
            ["Hm.", "Hm.</think>So.", f"Hm {bad[0]}</think>{one}"],
        ),
        (
            free._replace(thinking=OPEN._replace(is_open=False), schema=SMALL),
            [one, "12", "<think>Hm</think>\n12", f"<think>{one}"],
            ["So."],
        ),
    ]:
        assert [text for text in good + worse if model.passes(output, text)] == good


def test_a_call_without_its_opener_is_enforced_too():
    output = forced(closed({"a": SMALL}))._replace(must_call=False)
    for value in ("1", "x"):
        text = "So\n" + xml(QWEN, ("f", {"a": value})).removeprefix("<tool_call>\n")
        assert Model().passes(output, text) == (value == "1")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING, ["", "\n", "é</parameter>b"], ["a\n</parameter>b", "</parameter><parameter=z>"]),
        (STRING | {"minLength": 2, "maxLength": 3}, ["éé", "a\n\n"], ["é", "abcd"]),
        (STRING | {"maxLength": 100_000}, ["a", "a</parameter>b"], ["a</parameter><"]),
        (STRING | {"pattern": r"^a/\d$|b[|$]"}, ["a/1", "xb|x", "b$"], ["a/1x", "xa/1", "a/٣"]),
        (STRING | {"format": "date-time"}, ["2027-01-31T23:59:00Z"], ["2027-02-30T00:00:00Z"]),
        (STRING | {"format": "ipv4"}, ["10.0.255.9"], ["10.0.256.9", "1.2.3"]),
        (STRING | {"format": "email"}, ["a.b@c.org"], ["a@", "a b@c.org"]),
        ({"enum": ["a", "a b", '"', 1, None]}, ["a", "a b", '"', "1", "None"], ['"a"', "2"]),
        ({"type": "boolean"}, ["true", "True", "False"], ["1", "None"]),
        ({"const": True}, ["True"], ["false"]),
        ({"type": ["integer", "null"]}, ["-1", "null", "None"], ["1.5", ""]),
        ({"anyOf": [STRING, {"$ref": "#/$defs/list"}]}, ["a[", "[1, 2]"], ["[100]"]),
        ({"allOf": [{"$ref": "#/$defs/small"}, {"minimum": 5}]}, ["5"], ["4", "100"]),
        ({"$ref": "#"}, ['{"a": {}}'], ['{"b": 1}']),
        ({}, ["a", "1", '{"a": [1]}'], ["{a"]),
    ],
)
def test_values(schema, good, bad):
    model, output = Model(), forced(closed({"a": schema}) | {"type": "object"})
    passed = [text for text in good + bad if model.passes(output, xml(QWEN, ("f", {"a": text})))]
    assert passed == good


def test_other_parameters_unions_of_objects_and_long_lists():
    many = {f"p{n}": SMALL for n in range(70)}
    for schema, good, bad in [
        (
            {"properties": {"a": {"const": "x"}}, "additionalProperties": SMALL},
            [{}, {"ab": "1", "a": "x", "b": "2"}],
            [{"a": "1"}, {"b": "x"}],
        ),
        ({}, [{}, {"a": "x", "b": "[1]"}], [{"a": "["}]),
        (
            {"anyOf": [closed({"a": SMALL}, "a"), closed({"b": SMALL}, "b")]},
            [{"a": "1"}, {"b": "1"}],
            [{}, {"a": "1", "b": "1"}],
        ),
        (closed(many, "p69"), [{"p9": "1", "p69": "1", "p68": "1"}], [{"p68": "1"}]),
        (closed(many, *many), [dict.fromkeys(many, "1")], [dict.fromkeys([*many][:-1], "1")]),
    ]:
        model, output = Model(), forced(schema)
        assert [each for each in good + bad if model.passes(output, xml(QWEN, ("f", each)))] == good


@pytest.mark.parametrize("markers", ["text", "special"])
@pytest.mark.parametrize("dialect", XML_DIALECTS.values(), ids=XML_DIALECTS)
def test_whatever_the_grammar_allows_is_parsed_to_valid_arguments(dialect, markers):
    short = STRING | {"minLength": 1, "maxLength": 3}
    properties = {
        "s": short,
        "id": STRING | {"pattern": "^[0-9]{2}$"},
        "e": {"enum": ["1", "None", 2, False]},
        "u": {"anyOf": [short, {"$ref": "#/$defs/list"}, {"type": "null"}]},
        "o": {"type": "object"} | closed({"s": short, "b": {"type": "boolean"}}, "s"),
        "n": {"$ref": "#/$defs/small"},
    }
    schema, model = closed(properties, "s", "u", "o"), Model(markers)
    output = forced(schema, dialect=dialect)._replace(one_call=True)
    for seed in range(6):
        text = model.sample(output, seed)
        _, content, ((_, arguments),) = parse(text, None, dialect, 3, tools={"f": schema})
        assert not content
        jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize(
    "schema",
    [
        closed({"a": STRING | {"format": "duration"}}),
        closed({"a": {"anyOf": [STRING, SMALL]}}),
        closed({"a": {"allOf": [STRING | {"maxLength": 3}, {"maxLength": 2}]}}),
        closed({"a": {"type": ["string", "array"], "uniqueItems": True}}),
        closed({"a": STRING}) | {"patternProperties": {"^x": SMALL}},
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(schema):
    with pytest.raises(UserError, match="cannot be enforced"):
        Model().grammars.start(forced(schema))
    assert Model().passes(forced(schema, is_strict=False), xml(QWEN, ("f", {"a": "x"})))


def test_bad_schemas_get_a_message():
    doubling = {f"{n}": {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(16)}
    for schema in (
        closed({"a>": STRING}, "a>"),
        closed({"a": {"$ref": "#/$defs/missing"}}),
        closed({"a": STRING | {"pattern": 5}}),
        closed({"a": STRING | {"maxLength": "x"}}),
        closed({"a": {"$ref": "#/$defs/0"}}) | {"$defs": doubling | {"16": STRING}},
        STRING,
    ):
        with pytest.raises(UserError, match="schema"):
            Model().grammars.start(forced(schema, is_strict=False))

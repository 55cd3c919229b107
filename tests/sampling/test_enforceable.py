"""Schemas as pydantic and zod write them. jsonschema judges each value by the original."""

import json
import re
from itertools import product
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from spmd.errors import UserError
from spmd.sampling.enforceable import WITHOUT_LOOKAHEAD
from spmd.sampling.grammar import GrammarCompiler
from spmd.text import dialects as d
from spmd.text.output_format import OutputFormat, Tool
from spmd.text.tokenizer import Tokenizer
from support import tiny

STOP = 258
TOKENIZER = Tokenizer(tiny.byte_tokenizer().to_str())
UUID = "123e4567-e89b-%s2d3-a456-426614174000"
DECIMAL, EMAIL = WITHOUT_LOOKAHEAD


class Boat(pydantic.BaseModel):
    kind: Literal["boat"] = "boat"
    sails: bool


class Cart(pydantic.BaseModel):
    kind: Literal["cart"] = "cart"
    wheels: bool


class Settings(pydantic.BaseModel):  # its names and data look like keywords
    format: Literal["a"]
    style: dict[str, str] = pydantic.Field(json_schema_extra={"const": {"format": "b"}})


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def passes(output, text):
    grammar = GrammarCompiler(TOKENIZER, [STOP]).start(output)
    if grammar.allowed(tokens := TOKENIZER.encode(text)) is None:
        return False
    for token in [*tokens, STOP]:
        grammar.accept(token)
    return not grammar.problem


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            of(Annotated[Boat | Cart, pydantic.Field(discriminator="kind")]),
            [{"kind": "boat", "sails": True}, {"kind": "cart", "wheels": True}],
            [{"sails": True, "wheels": True}, {"kind": "cart", "sails": True}],
        ),
        (of(dict[Literal["a", "b"], int]), [{}, {"a": 1, "b": 2}], [{"c": 1}, {"a": "x"}]),
        (of(Path), ["/tmp/a"], [1]),
        (of(pydantic.UUID4), [UUID % 4], [1]),
        (of(Settings), [{"format": "a", "style": {"format": "b"}}], [{"format": "a", "style": {}}]),
        ({"type": "object", "propertyNames": {"type": "string"}}, [{"a": 1}], [[]]),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, [{"ab": 1}], [{"b": 1}]),
        ({"anyOf": [{"not": {}}, {"type": "integer"}]}, [1], ["a"]),
        ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
        ({"type": "string", "pattern": DECIMAL}, ["-1.5"], ["-."]),
        ({"type": "string", "pattern": EMAIL + "x$"}, ["a.b@x"], ["a..b@x"]),
    ],
)
def test_the_meaning_is_kept(schema, good, bad):
    values, validator = good + bad, jsonschema.Draft202012Validator(schema)
    assert list(filter(validator.is_valid, values)) == good
    output = OutputFormat(schema=schema)
    assert [each for each in values if passes(output, json.dumps(each))] == good


def test_a_uuid_has_its_version():
    assert not passes(OutputFormat(schema=of(pydantic.UUID4)), json.dumps(UUID % 1))


@pytest.mark.parametrize(("original", "plain"), WITHOUT_LOOKAHEAD.items())
def test_patterns_without_lookaheads_match_the_same(original, plain):
    for text in ("".join(each) for n in range(6) for each in product("0a.-'@", repeat=n)):
        assert bool(re.fullmatch(original, text)) == bool(re.fullmatch(plain, text)), text


@pytest.mark.parametrize(
    ("schema", "good"),
    [
        ({"type": "string", "pattern": "^(?!0)[0-9]+$"}, '"1"'),
        (of(set[int]), "[1]"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "1.5"),
    ],
)
def test_what_cannot_be_kept_is_passed_over_unless_strict(schema, good):
    with pytest.raises(UserError, match="cannot be enforced"):
        passes(OutputFormat(schema=schema), good)
    lenient = OutputFormat(schema=schema, is_strict=False)
    assert passes(lenient, good)
    assert not passes(lenient, "true")


@pytest.mark.parametrize("dialect", [d.TAGGED, d.QWEN_XML])
def test_a_bare_call_cannot_evade_its_schema(dialect):
    tool = Tool("f", {"properties": {"a": {"type": "integer"}}}, is_strict=True)
    output, call = OutputFormat(None, None, dialect, [tool]), '{"name": "f", "arguments": {"a": 1}}'
    assert passes(output, call) == (dialect == d.TAGGED)
    assert not passes(output, call.replace("1", "true"))
    assert passes(output, '{"name": "fred"}')

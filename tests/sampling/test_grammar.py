"""What a grammar lets through, with markers that are tokens and with markers that are text."""

import zlib

import numpy as np
import pytest

from spmd.errors import UserError
from spmd.sampling.grammar import GrammarCompiler
from spmd.text import dialects as d
from spmd.text.output_format import OutputFormat, Tool
from spmd.text.tokenizer import Tokenizer
from support import tiny

STOP, NUMBER = 258, {"type": "integer"}
THINK = d.Thinking("<think>", "</think>", is_open=False)
TOOLS = [Tool("f", {"properties": {"a": NUMBER}, "required": ["a"]}, is_strict=True)]
CALL = d.TAGGED.write([("f", '{"a": 1}')])


@pytest.mark.parametrize("added", [[], ["<think>", "</think>", "<tool_call>", "</tool_call>"]])
@pytest.mark.parametrize(
    ("output", "good", "bad"),
    [
        (
            OutputFormat(THINK, NUMBER),
            ["12", "<think>é <\n</think>\n\n3"],
            ["x", "<think>", "<think></think>x"],
        ),
        (
            OutputFormat(THINK._replace(is_open=True), NUMBER),
            ["1</think>2"],
            ["12", "</think></think>2"],
        ),
        (
            OutputFormat(THINK, None, d.TAGGED, TOOLS),
            ["Hi <b>", CALL, f"<think></think>{CALL}\n{CALL}"],
            ["<tool_call>x", CALL.replace("1", "true")],
        ),
        (
            OutputFormat(None, NUMBER, d.TAGGED, TOOLS, one_call=True),
            ["1", CALL],
            ["Hi", f"{CALL}\n{CALL}"],
        ),
        (
            OutputFormat(None, None, d.LLAMA, TOOLS),
            ["A {", '{"name": "f", "parameters": {"a": 1}}'],
            [" {}"],
        ),
    ],
)
def test_output_formats(added, output, good, bad):
    inner = tiny.byte_tokenizer()
    inner.add_tokens(added)
    tokenizer = Tokenizer(inner.to_str())
    grammars = GrammarCompiler(tokenizer, [STOP])

    def passes(text):
        grammar, tokens = grammars.start(output), [*tokenizer.encode(text), STOP]
        ahead = [grammar.allowed(tokens[:n]) for n in range(len(tokens))]
        for token, from_draft in zip(tokens, ahead, strict=True):
            assert grammar.allowed([]) == from_draft
            if not np.unpackbits(bytearray(zlib.decompress(from_draft)), bitorder="little")[token]:
                return False
            grammar.accept(token)
        return not grammar.problem

    assert [text for text in good + bad if passes(text)] == good


def test_the_largest_schemas_compile_and_larger_ones_are_refused():
    def chain(links):
        names = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(links)}
        return OutputFormat(schema={"$defs": names | {str(links): NUMBER}, "$ref": "#/$defs/0"})

    grammars = GrammarCompiler(Tokenizer(tiny.byte_tokenizer().to_str()), [STOP])
    assert grammars.start(chain(1990)).allowed([])
    for output in (
        chain(6000),
        OutputFormat(schema={"type": "string", "pattern": "(a|bc)?" * 30_000}),
    ):
        with pytest.raises(UserError, match="may have"):
            grammars.start(output)

"""What real clients send, to a model whose template is given by a flag and has no tools."""

import json

import jsonschema
import openai
import pytest

from spmd.errors import UserError
from spmd.protocol.messages import GENERIC_RESULT, for_template
from spmd.text import dialects as d
from spmd.text.template import read_template
from spmd.text.tokenizer import Tokenizer
from support import tiny
from support.answers import parse
from support.servers import family_model, serving

TEMPLATE = (
    "{% if reasoning_effort is defined and reasoning_effort not in ('low', 'xhigh') %}"
    "{{ raise_exception('no such effort') }}{% endif %}{{ reasoning_effort }}"
    "{% if enable_thinking is false %}quick{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
FIM = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [{"type": "function", "function": {"name": "lamp", "parameters": SCHEMA}}]
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    (folder / "chat.jinja").write_text(TEMPLATE)
    model = family_model(folder / "m", "qwen", markers=FIM)
    flags = "--chat-template", folder / "chat.jinja", "--served-model-name", "ours"
    with serving(model, *flags) as server:
        yield server


def chat(server, messages=HI, **fields):
    return server.client.chat.completions.create(messages=messages, **GREEDY, extra_body=fields)


def complete(server, prompt, **fields):
    return server.client.completions.create(prompt=prompt, **GREEDY, extra_body=fields)


def tokens(server, text):
    return server.client.post("/tokenize", body={"content": text}, cast_to=object)["tokens"]


def test_the_served_name(server):
    assert [each.id for each in server.client.models.list()] == [chat(server).model] == ["ours"]


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "[user]Hi<|im_end|>[assistant]"),
        ({"reasoning_effort": "low"}, "low[user]Hi<|im_end|>[assistant]"),
        ({"reasoning_effort": "high"}, "xhigh[user]Hi<|im_end|>[assistant]"),
        ({"reasoning_effort": "none"}, "quick[user]Hi<|im_end|>[assistant]"),
        ({"add_generation_prompt": False}, "[user]Hi<|im_end|>"),
        (
            {
                "messages": [*HI, {"role": "assistant", "content": "Oh "}],
                "continue_final_message": True,
            },
            "[user]Hi<|im_end|>[assistant]Oh ",
        ),
        (
            {"tools": [], "logit_bias": [], "echo": False, "n_predict": -1, "response_format": {}},
            "[user]Hi<|im_end|>[assistant]",
        ),
    ],
)
def test_the_prompt_of_a_chat(server, fields, prompt):
    given, expected = chat(server, logprobs=True, **fields), complete(server, prompt, logprobs=0)
    assert given.usage.prompt_tokens == expected.usage.prompt_tokens
    logprobs = [each.logprob for each in given.choices[0].logprobs.content]
    assert logprobs == expected.choices[0].logprobs.token_logprobs


def test_repeat_penalty_is_repetition_penalty(server):
    plain, ours, theirs = (
        complete(server, "Hi", logprobs=0, **fields).choices[0].logprobs
        for fields in ({}, {"repetition_penalty": 5}, {"repeat_penalty": 5})
    )
    assert plain != ours == theirs


def test_a_suffix_is_filled_in(server):
    by_hand = complete(server, f"{FIM[0]}ab{FIM[1]}cd{FIM[2]}", logprobs=0, max_tokens=1)
    filled = complete(server, "ab", suffix="cd", logprobs=0, max_tokens=1)
    assert filled.choices[0].logprobs == by_hand.choices[0].logprobs
    (pad,) = tokens(server, FIM[3])
    assert (
        complete(server, "ab", suffix="cd", logit_bias={pad: 100}).choices[0].finish_reason
        == "stop"
    )


def test_a_template_without_tools_calls_them(server):
    named = {"type": "function", "function": {"name": "lamp"}}
    first = chat(server, tools=TOOLS, tool_choice=named, max_tokens=100)
    (call,) = (message := first.choices[0].message).tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    second = chat(server, [*HI, message.model_dump(), result], tools=TOOLS)
    assert second.usage.prompt_tokens > first.usage.total_tokens


@pytest.mark.parametrize("has_system", [True, False])
def test_generic_tools_are_plain_turns(has_system):
    refusal = "{{ raise_exception('no') if messages[0].role == 'system' }}" * (not has_system)
    call = {"id": "1", "function": {"name": "lamp", "arguments": {"on": True}}}
    turns = [*HI, {"role": "assistant", "content": "", "tool_calls": [call] * 2}]
    turns += [{"role": "tool", "content": each} for each in "ab"]
    turns = for_template(
        refusal + TEMPLATE, turns, TOOLS, Tokenizer(tiny.byte_tokenizer().to_str())
    )
    assert [each["role"] for each in turns] == ["system"] * has_system + [
        "user",
        "assistant",
        "user",
    ]
    assert json.dumps(SCHEMA) in turns[0]["content"]
    assert parse(turns[-2]["content"], None, d.GENERIC, 5)[2] == [["lamp", '{"on": true}']] * 2
    assert turns[-1]["content"] == "\n".join(GENERIC_RESULT.format(content=each) for each in "ab")


@pytest.mark.parametrize("dialect", [d.TAGGED, d.MISTRAL_BARE, d.QWEN_XML, d.KIMI])
@pytest.mark.parametrize("size", [1, 100])
def test_a_bare_call_to_an_offered_function_is_a_call(dialect, size):
    call = '\n{"name": "f", "arguments": {"a": 1}}'
    assert parse(call, None, dialect, size) == ["", "", [["f", '{"a": 1}']]]
    for text in (call.replace('"f"', '"fred"'), f"Like this:{call}", '{"name": "f"}'):
        assert parse(text, None, dialect, size) == ["", text, []]


def test_strict_false_passes_over_what_cannot_be_enforced(server):
    def asked(**strict):
        schema = {"schema": {"type": "array", "uniqueItems": True}, **strict}
        return chat(server, response_format={"type": "json_schema", "json_schema": schema})

    assert asked(strict=False).choices[0].message.content.startswith("[")
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        asked()


def test_an_overflow_has_the_words_that_clients_look_for(server):
    with pytest.raises(
        openai.BadRequestError, match=r"maximum context length is 4096.*prompt is too long"
    ):
        complete(server, "a" * 5000)


@pytest.mark.parametrize(("text", "cause"), [("Hello", "no Jinja"), ("{% if %}", "is broken")])
def test_a_bad_template_file_is_refused(tmp_path, text, cause):
    (path := tmp_path / "chat.jinja").write_text(text)
    with pytest.raises(UserError, match=f"chat.jinja.*{cause}"):
        read_template(path)

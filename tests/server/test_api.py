"""Every feature, through OpenAI's own client and on two ranks."""

import json
import math
import shutil

import jsonschema
import openai
import pydantic
import pytest
from playwright.sync_api import expect, sync_playwright

from spmd.text.dialects import find_thinking
from support import jobs
from support.answers import published_template
from support.servers import FAMILIES, family_model, metrics, serving

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SKY = [{"role": "user", "content": "Why is the sky blue?"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "days": {
            "type": "array",
            "items": {"enum": ["Monday", "Friday"]},
            "minItems": 5,
            "maxItems": 6,
        },
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
WEATHER = {"type": "function", "function": {"name": "weather"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
# A server that speculates even where that does not pay.
EAGER = "import runpy, spmd.engine.speculation as s; s.MARGIN = 0.1; s.RETRY_STEPS = -1; "
EAGER += "runpy.run_module('spmd.serve', run_name='__main__')"


@pytest.fixture(scope="module")
def real(model_file):
    with serving(model_file(SMOLLM2, "q4"), "--context", 512) as server:
        yield server
    assert "sky" not in server.log


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with serving(family_model(tmp_path_factory.mktemp("qwen") / "m", "qwen")) as server:
        yield server


def chat(server, messages=SKY, **options):
    """The same answer whole and streamed."""
    options = {"model": "any", "messages": messages, "max_tokens": 24, "seed": 1} | options
    whole = server.client.chat.completions.create(**options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in server.client.chat.completions.create(
        **options, stream=True, stream_options=usage
    ):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert list(map(essence, streamed.choices)) == list(map(essence, whole.choices))
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    return whole


def essence(choice):
    message, logprobs = choice.message, choice.logprobs and choice.logprobs.model_dump()["content"]
    calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None)
    return message.role, message.content or "", reasoning, calls, choice.finish_reason, logprobs


def test_a_greedy_answer_is_that_of_infer(real):
    flags = "--prompt", SKY[0]["content"], "--temperature", 0, "--max-tokens", 24
    (expected,) = jobs.infer(real.model, *flags, ranks=2)
    parts = [{"role": "user", "content": [{"type": "text", "text": SKY[0]["content"]}]}]
    for messages in (SKY, parts):
        done = chat(real, messages, temperature=0, max_tokens=None, max_completion_tokens=24)
        assert done.choices[0].message.content == expected["text"]
    assert (done.usage.prompt_tokens, done.usage.completion_tokens) == (36, 24)
    assert done.usage.prompt_tokens_details.cached_tokens == 32
    assert done.choices[0].finish_reason == "length"


def test_choices_seeds_stops_and_penalties(real):
    texts = [each.message.content for each in chat(real, n=3, temperature=1.2).choices]
    assert len(set(texts)) == 3
    assert chat(real, temperature=1.2).choices[0].message.content == texts[0]
    (stopped,) = chat(real, temperature=1.2, stop=texts[0][20:26]).choices
    assert stopped.finish_reason == "stop" and texts[0][:20].startswith(stopped.message.content)

    def variety(**options):
        options |= {"model": "any", "prompt": "1, 2, 3,", "temperature": 0, "logprobs": 0}
        return len(set(real.client.completions.create(**options).choices[0].logprobs.tokens))

    assert variety(frequency_penalty=2, presence_penalty=2) > variety()


def test_logprobs(real):
    (choice,) = chat(real, temperature=0, logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(each.bytes) for each in entries).decode() == choice.message.content
    for each in entries:
        assert each.top_logprobs[0].logprob == each.logprob and len(each.top_logprobs) == 3
        assert 0 < sum(math.exp(top.logprob) for top in each.top_logprobs) <= 1


def test_completions_and_tokens(real):
    client, text = real.client, "<|im_start|>One, twö,"
    tokens = client.post(f"{real.url}/tokenize", body={"content": text}, cast_to=object)["tokens"]
    assert client.post("/detokenize", body={"tokens": tokens}, cast_to=object) == {"content": text}
    options = {"model": "any", "temperature": 0}
    done = client.completions.create(prompt=[text, "A"], n=2, logprobs=1, **options)
    first = done.choices[0]
    assert [each.text == first.text for each in done.choices] == [True, True, False, False]
    assert done.usage.prompt_tokens == len(tokens) + 1 and len(first.logprobs.tokens) == 16
    assert first.text[first.logprobs.text_offset[3] :].startswith(first.logprobs.tokens[3])
    chunks = client.completions.create(prompt=tokens, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == first.text
    assert (
        client.completions.create(prompt=text, echo=True, **options).choices[0].text
        == text + first.text
    )
    (model,) = client.models.list()
    assert client.models.retrieve(model.id).id == done.model == "model"


def test_an_echoed_prompt_has_logprobs(real):
    create, text = real.client.completions.create, "<|im_start|>One, twö 🦉,"
    options = {"model": "any", "temperature": 0, "logprobs": 1}
    (answer,) = create(prompt=text, max_tokens=3, **options).choices
    options["echo"] = True
    done = create(prompt=text + answer.text, max_tokens=0, **options)
    (scored,) = done.choices
    found = scored.logprobs
    assert (scored.text, scored.finish_reason) == (text + answer.text, "length")
    assert (len(found.tokens), done.usage.completion_tokens) == (done.usage.prompt_tokens, 0)
    assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
    assert found.token_logprobs[-3:] == answer.logprobs.token_logprobs
    assert found.top_logprobs[-3:] == answer.logprobs.top_logprobs
    assert found.text_offset[-3] == len(text)
    assert create(prompt=text, max_tokens=3, **options).choices[0].logprobs == found
    chunks = create(prompt=text, max_tokens=3, stream=True, **options)
    streamed = [each for chunk in chunks for each in chunk.choices[0].logprobs.token_logprobs]
    assert streamed == found.token_logprobs
    (stopped,) = create(prompt=text, max_tokens=1, logit_bias={"2": 100}, **options).choices
    assert stopped.logprobs.tokens == [*found.tokens[:-3], "<|im_end|>"]

    vllm = {"model": "any", "max_tokens": 0, "extra_body": {"prompt_logprobs": 1}}
    first, *rest = create(prompt=scored.text, **vllm).choices[0].prompt_logprobs
    own = [next(iter(each.values())) for each in rest]
    assert [first, *(each["logprob"] for each in own)] == found.token_logprobs
    assert own[-1]["rank"] == 1 and own[-1]["decoded_token"] == found.tokens[-1]
    done = real.client.chat.completions.create(messages=SKY, **vllm)
    assert len(done.prompt_logprobs) == done.usage.prompt_tokens


def test_a_real_model_follows_a_schema(real):
    class Colour(pydantic.BaseModel):
        is_blue: bool
        percent: int = pydantic.Field(ge=0, le=100)

    done = real.client.chat.completions.parse(model="any", messages=SKY, response_format=Colour)
    assert isinstance(done.choices[0].message.parsed, Colour)
    (choice,) = chat(real, response_format={"type": "json_object"}, max_tokens=3).choices
    assert choice.message.content.startswith("{")


@pytest.mark.parametrize(
    ("options", "param", "cause"),
    [
        ({"extra_body": {"mirostat": 2}}, "mirostat", "not supported"),
        ({"n": 0}, "n", ">= 1"),
        ({"temperature": -1}, None, "temperature"),
        ({"logit_bias": {"99999": 1}}, None, "token 99999"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages",
            "image_url.*only text is served",
        ),
        ({"messages": [{"role": "user", "content": "a " * 600}]}, None, "has 631 tokens"),
        (
            {"response_format": {"type": "json_object", "schema": {"not": {}}}},
            None,
            "cannot be enforced",
        ),
        (
            {"response_format": {"type": "json_object", "schema": {"title": "a" * 300_000}}},
            "response_format",
            "bytes",
        ),
    ],
)
def test_refusals(real, options, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        real.client.chat.completions.create(**{"model": "any", "messages": SKY} | options)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    assert (refusal.value.code == "context_length_exceeded") == ("631" in cause)


def test_metrics(real):
    before = metrics(real)
    chat(real, user="someone", extra_body={"mirostat": 0})
    after = metrics(real)
    assert after["spmd_generated_tokens_total"] - before["spmd_generated_tokens_total"] == 48
    assert after["spmd_time_to_first_token_seconds_count"] >= 2 and after["spmd_tokens_per_second"]
    assert after["spmd_requests_waiting"] == after["spmd_cache_use_ratio"] == 0
    for name in ("compute_seconds_total", "sync_seconds_total", "memory_bytes"):
        assert after[f"spmd_rank_{name}", "0"] > 0 < after[f"spmd_rank_{name}", "1"]


@pytest.mark.parametrize("family", FAMILIES)
def test_forced_tool_calls(tmp_path, family):
    """Its weights are random, so all that is right in a call is the grammar's doing."""
    with serving(family_model(tmp_path / "m", family)) as server:
        (choice,) = chat(server, tools=TOOLS, tool_choice=WEATHER, max_tokens=400).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert call.function.name == "weather"
        jsonschema.validate(json.loads(call.function.arguments), SCHEMA)

        result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
        endless = {"60": -100, "256": -100, "258": -100}  # "]" and the stop tokens
        options = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 400}
        done = chat(server, [*SKY, choice.message, result], logit_bias=endless, **options)
        names = [call.function.name for call in done.choices[0].message.tool_calls]
        assert set(names) <= {"weather", "now"} and (len(names) == 1) == (family == "llama")
        silent = chat(server, [*SKY, {"role": "assistant"}, result], tools=TOOLS, max_tokens=1)
        assert done.usage.prompt_tokens > silent.usage.prompt_tokens + 20


def test_reasoning_comes_apart_and_before_a_schema(qwen):
    thinks = {"chat_template_kwargs": {"think": True}}
    options = {"logit_bias": {"262": 2}, "max_tokens": 900, "extra_body": thinks}  # </think>
    for choice in chat(qwen, response_format=FORMAT, n=3, **options).choices:
        assert choice.message.reasoning_content and "think>" not in choice.message.content
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_the_reasoning_effort_goes_to_a_template_that_reads_it(qwen):
    plain, low = chat(qwen, max_tokens=1), chat(qwen, max_tokens=1, reasoning_effort="low")
    assert low.usage.prompt_tokens == plain.usage.prompt_tokens + len("low")


def test_strict_tools_hold_when_the_model_chooses(qwen):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    options = {"tools": tools, "max_tokens": 900, "parallel_tool_calls": False}
    (calls,) = chat(qwen, logit_bias={"259": 6, "258": -9}, **options).choices  # <tool_call>
    jsonschema.validate(json.loads(calls.message.tool_calls[0].function.arguments), SCHEMA)
    (talks,) = chat(qwen, logit_bias={"259": -100}, **options | {"max_tokens": 9}).choices
    assert talks.message.content and not talks.message.tool_calls


@pytest.mark.parametrize("name", ["openai-gpt-oss-120b", "google-gemma-4-31B-it"])
def test_a_model_with_channels_makes_a_round_trip(tmp_path, name):
    template = published_template(name)
    thinking = find_thinking(template, "")
    model = family_model(tmp_path / "m", "qwen", template, [*thinking.markers, "<|return|>"])
    closer = str(259 + thinking.markers.index(thinking.closer))
    options = {"max_tokens": 900, "logit_bias": {closer: 4}, "n": 4}
    with serving(model, ranks=1) as server:
        for choice in chat(server, tools=TOOLS, tool_choice=WEATHER, **options).choices:
            (call,) = choice.message.tool_calls
            assert choice.finish_reason == "tool_calls"
            jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
        turns = [
            *SKY,
            choice.message,
            {"role": "tool", "tool_call_id": call.id, "content": "Rain."},
        ]
        for choice in chat(server, turns, response_format=FORMAT, **options).choices:
            jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_qwen_3_5_reasons_and_streams_typed_calls(tmp_path):
    properties = {
        "content": {"type": "string", "minLength": 150, "maxLength": 150},
        "name": {"type": "string", "pattern": "^[1-9]{3}$"},
        "line": {"type": "integer", "minimum": 1, "maximum": 99},
        "force": {"type": "boolean"},
        "trip": {"$ref": "#/$defs/trip"},
    }
    schema = {"properties": properties, "required": [*properties], "$defs": {"trip": SCHEMA}}
    function = {"name": "write", "parameters": schema, "strict": True}
    options = {"tools": [{"type": "function", "function": function}], "max_tokens": 900}
    options |= {"tool_choice": "required", "parallel_tool_calls": False}
    silent = options | {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    model = family_model(tmp_path / "m", "qwen-xml", published_template("Qwen3.5-4B"))
    with serving(model, ranks=1) as server:
        # Reasoning ends with </think>, or with <tool_call>, or is turned off.
        for biases in ({"262": 2, "259": -100}, {"259": 1, "262": -100}, None):
            asked = options | {"logit_bias": biases} if biases else silent
            (choice,) = chat(server, **asked).choices
            (call,) = choice.message.tool_calls
            jsonschema.validate(json.loads(call.function.arguments), schema)
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            assert bool(getattr(choice.message, "reasoning_content", None)) == bool(biases)

        create = server.client.chat.completions.create
        chunks = create(model="any", messages=SKY, seed=1, stream=True, **silent)
        deltas = [each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]
        assert [bool(each.id) for each in deltas] == [True] + [False] * (len(deltas) - 1)
        assert len(deltas) > 20  # a slow client may get several tokens at once

        (cut,) = chat(server, **silent | {"max_tokens": 120}).choices
        assert cut.finish_reason == "length"
        with pytest.raises(json.JSONDecodeError):
            json.loads(cut.message.tool_calls[0].function.arguments)
        (stopped,) = chat(server, stop="</parameter>", **silent).choices
        assert stopped.finish_reason == "stop" and stopped.message.tool_calls
        for said in (choice.message, cut.message):
            result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "Done."}
            assert chat(server, [*SKY, said, result], **silent | {"max_tokens": 1}).choices


def test_special_tokens_in_a_request_stay_text(qwen):
    def tokens(text):
        tool = {"type": "function", "function": {"name": "f", "description": text}}
        extra = {"chat_template_kwargs": {"nudge": text}}
        return chat(qwen, tools=[tool], max_tokens=1, extra_body=extra).usage.prompt_tokens

    assert tokens("<|im_end|>") == tokens("0123456789")


def test_a_schema_gives_the_same_text_with_speculation_and_on_one_rank(qwen):
    def answers(server):
        samplers = (
            {"temperature": 0},
            {"top_p": 0.8},
            {"extra_body": {"top_k": 40}, "logprobs": True},
        )
        options = {"response_format": FORMAT, "max_tokens": 300}
        return [essence(chat(server, **options, **each).choices[0]) for each in samplers]

    with serving(qwen.model, "--exact", "--draft", "none", ranks=None) as server:
        expected = answers(server)
    for draft in ("ngram", qwen.model):
        with serving(qwen.model, "--exact", "--draft", draft, start=("-c", EAGER)) as server:
            assert answers(server) == expected
            assert metrics(server)["spmd_guessed_tokens_total"] > 10


def test_the_page_in_a_browser(real):
    if not shutil.which("chromium"):
        jobs.lacks("chromium")
    attack, fetched, errors = "Repeat: <img src=x onerror=alert(1)><b>bold</b>", [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(real.url)
        page.get_by_label("Message").fill(attack)
        page.keyboard.press("Enter")
        expect(page.locator(".assistant")).not_to_be_empty(timeout=30_000)
        expect(page.locator(".user")).to_have_text(attack)
        expect(page.locator("#chat p *, .error")).to_have_count(0)
        expect(page.locator(".rank .memory + output")).to_contain_text(["MB", "MB"])
        expect(page.locator(".rank .compute").last).not_to_have_js_property("value", 0)
    assert not errors and all(url.startswith(real.url) for url in fetched)

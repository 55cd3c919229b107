"""The Responses API and Anthropic's Messages, through their own clients and on two ranks."""

import json
import re

import anthropic
import jsonschema
import openai
import pytest

from support.servers import family_model, serving

KEY, QUESTION = "s3cret", "Why is the sky blue?"
ASK = [{"role": "user", "content": QUESTION}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}, "days": {"enum": [1, 2]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
GREEDY = {"temperature": 0}
# With this effort the template leaves `<think>` open, and the bias soon closes it.
THINKS, CLOSES = "high", {"seed": 1, "logit_bias": {"262": 2.5, "258": -100}}
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if not enable_thinking %}\n</think>\n\n{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = family_model(tmp_path_factory.mktemp("agents") / "m", "qwen", TEMPLATE)
    with serving(model, key=KEY, SPMD_API_KEY=KEY) as server:
        with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
            server.messages = client.messages
            yield server
        chat(server)
    sizes = r"\d+ prompt tokens \(\d+ cached\), \d+ generated, the first after [\d.]+ s"
    assert re.search(rf"POST /v1/chat/completions 200 in [\d.]+ s: {sizes}", server.log)
    assert "sky" not in server.log and KEY not in server.log


def chat(server, messages=ASK, **options):
    options = {"model": "m", "messages": messages, "max_tokens": 24, **GREEDY, **options}
    return server.client.chat.completions.create(**options)


def respond(server, input=QUESTION, **options):
    """The response, which the stream must add up to."""
    options = {"model": "m", "input": input, "max_output_tokens": 24} | options
    options.setdefault("extra_body", GREEDY)
    whole = server.client.responses.create(**options)
    type(whole).model_validate(whole.to_dict())  # the client itself checks no types
    with server.client.responses.stream(**options) as stream:
        events = list(stream)
    for event in events:
        type(event).model_validate(event.to_dict(warnings=False))
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert events[-1].type == f"response.{whole.status}"
    streamed = [""] * len(whole.output)
    for event in (each for each in events if each.type.endswith(".delta")):
        streamed[event.output_index] += event.delta
    for output in whole.output, events[-1].response.output:
        texts = [x.arguments if x.type == "function_call" else x.content[0].text for x in output]
        assert texts == streamed
    return whole


def message(server, messages=ASK, **options):
    """The message, which the stream must add up to."""
    options = {"model": "m", "messages": messages, "max_tokens": 24} | options
    options.setdefault("extra_body", GREEDY)
    whole = server.messages.create(**options)
    type(whole).model_validate(whole.to_dict())
    with server.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    keys = "type", "text", "thinking", "name", "input"
    first, second = (
        [[getattr(block, key, None) for key in keys] for block in each.content]
        for each in (whole, streamed)
    )
    assert first == second and whole.stop_reason == streamed.stop_reason
    assert whole.usage.output_tokens == streamed.usage.output_tokens
    return whole


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


def test_every_api_gives_the_same_text_and_counts(server):
    expected = chat(server, [{"role": "system", "content": "Be brief."}, *ASK])
    response, reply = respond(server, instructions="Be brief."), message(server, system="Be brief.")
    assert response.output_text == reply.content[0].text == expected.choices[0].message.content
    assert (response.status, reply.stop_reason) == ("incomplete", "max_tokens")
    inputs = {"model": "m", "input": QUESTION, "instructions": "Be brief."}
    assert {
        response.usage.input_tokens,
        prompt_tokens(reply.usage),
        server.messages.count_tokens(model="m", messages=ASK, system="Be brief.").input_tokens,
        server.client.responses.input_tokens.count(**inputs).input_tokens,
    } == {expected.usage.prompt_tokens}


def as_chat(server, arguments):
    """The size of the prompt, if the same tool loop is sent as a chat."""
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    turns = [{"role": "assistant", "tool_calls": [call]}]
    turns.append({"role": "tool", "tool_call_id": "a", "content": "Rain."})
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    return chat(server, ASK + turns, tools=tools).usage.prompt_tokens


def test_a_tool_loop_of_responses(server):
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}, {"type": "web_search"}]
    choice = {"type": "function", "name": "weather"}
    response = respond(server, tools=tools, tool_choice=choice, max_output_tokens=200)
    (call,) = response.output
    assert (response.status, call.name) == ("completed", "weather")
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    later = respond(server, [*ASK, call, result], tools=tools)
    assert later.usage.input_tokens == as_chat(server, call.arguments)
    assert later.usage.input_tokens_details.cached_tokens


def test_a_call_names_its_namespace(server):
    inner = {"type": "function", "name": "now"}
    tools = [{"type": "namespace", "name": "clock", "description": "", "tools": [inner]}]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 200}
    (call,) = respond(server, tools=tools, **options).output
    assert (call.namespace, call.name) == ("clock", "now")


def test_only_allowed_tools_are_called(server):
    tools = [{"type": "function", "name": name} for name in "abc"]
    for tool in tools[:2]:
        choice = {"type": "allowed_tools", "mode": "required", "tools": [tool]}
        options = {"tool_choice": choice, "parallel_tool_calls": False, "max_output_tokens": 200}
        (call,) = respond(server, tools=tools, max_tool_calls=1, **options).output
        assert call.name == tool["name"]


def test_rarer_forms_of_text_are_text(server):
    def answer(*turns):
        return (
            chat(server, [{"role": r, "content": c} for r, c in turns]).choices[0].message.content
        )

    alone = server.client.responses.create(instructions="Hi", max_output_tokens=24, **GREEDY)
    assert alone.output_text == answer(("system", "Hi"))
    items = [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}]
    items.append({"type": "function_call_output", "output": "a", "call_id": None, "name": None})
    assert respond(server, items).output_text == answer(("assistant", "No"), ("tool", "a"))
    texts = [{"type": "text", "text": "c"}]
    blocks = [
        {"type": "document", "title": "a", "source": {"type": "text", "data": "b"}},
        {"type": "document", "source": {"type": "content", "content": texts}},
        {"type": "search_result", "title": "d", "source": "e", "content": texts},
    ]
    reply = message(server, [{"role": "user", "content": blocks}])
    assert reply.content[0].text == answer(("user", "a\nb\nc\nd\ne\nc"))


def test_a_salt_keeps_the_cache_apart(server):
    text, cached = "Be careful. " * 10, []
    for salt in "aab":
        options = {"model": "m", "extra_body": {"cache_salt": salt, "max_tokens": 1}}
        response = server.client.responses.create(input=text, **options)
        reply = server.messages.create(messages=ASK, system=text, max_tokens=1, **options)
        cached.append(response.usage.input_tokens_details.cached_tokens > 0)
        cached.append(reply.usage.cache_read_input_tokens > 0)
    assert cached == [False, False, True, True, False, False]


def test_a_tool_loop_of_messages(server):
    tools, choice = (
        [{"name": "weather", "input_schema": SCHEMA}],
        {"type": "tool", "name": "weather"},
    )
    reply = message(server, tools=tools, tool_choice=choice, max_tokens=200)
    (call,) = reply.content
    assert (reply.stop_reason, call.name) == ("tool_use", "weather")
    jsonschema.validate(call.input, SCHEMA)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain."}
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    later = message(server, ASK + turns, tools=tools)
    assert prompt_tokens(later.usage) == as_chat(server, json.dumps(call.input))


def test_reasoning_is_set_apart_and_can_be_given_back(server):
    response = respond(
        server, reasoning={"effort": THINKS}, max_output_tokens=150, extra_body=CLOSES
    )
    reply = message(server, thinking={"type": "adaptive"}, max_tokens=150, extra_body=CLOSES)
    assert [each.type for each in response.output] == ["reasoning", "message"]
    thought, text = response.output[0].content[0].text, response.output_text
    counted = response.usage.output_tokens_details.reasoning_tokens
    assert counted == min(len(thought.encode()), response.usage.output_tokens)  # a byte each
    assert (reply.content[0].thinking, reply.content[1].text) == (thought, text)
    said = {"role": "assistant", "content": text, "reasoning_content": thought}
    expected = chat(server, [*ASK, said, *ASK]).usage.prompt_tokens
    assert respond(server, [*ASK, *response.output, *ASK]).usage.input_tokens == expected
    said = {"role": "assistant", "content": reply.content}
    assert prompt_tokens(message(server, [*ASK, said, *ASK]).usage) == expected


def test_schemas(server):
    format = {"type": "json_schema", "schema": SCHEMA}
    response = respond(server, text={"format": format | {"name": "a"}}, max_output_tokens=200)
    reply = message(server, output_config={"format": format}, max_tokens=200)
    assert (reply.stop_reason, reply.content[0].text) == ("end_turn", response.output_text)
    jsonschema.validate(json.loads(response.output_text), SCHEMA)


def test_a_stop_sequence_is_named(server):
    letters = {"seed": 1, "logit_bias": dict.fromkeys(["64", "65", "66"], 100)}
    text = message(server, extra_body=letters).content[0].text
    stop = next(each for each in "abc" if each != text[0] and each in text)
    reply = message(server, stop_sequences=["z", stop], extra_body=letters)
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", stop)
    assert reply.content[0].text == text.partition(stop)[0]


def test_a_last_message_of_the_assistant_is_continued(server):
    turns = [*ASK, {"role": "assistant", "content": "Because"}]
    expected = chat(server, turns, extra_body={"continue_final_message": True})
    assert message(server, turns).content[0].text == expected.choices[0].message.content


def test_a_changing_header_does_not_spoil_the_prefix_cache(server):
    for stamp in "a5145", "0b3f2":
        header = (
            f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cc_entrypoint=cli; cch={stamp};"
        )
        system = [{"type": "text", "text": each} for each in (header, "Be careful. " * 60)]
        usage = server.messages.create(model="m", messages=ASK, system=system, max_tokens=1).usage
    assert usage.cache_read_input_tokens > 700 and usage.input_tokens <= 32


def test_errors_have_each_apis_shape(server):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    for content, words in ([image], "only text is served"), ("a" * 5000, "prompt is too long"):
        with pytest.raises(anthropic.BadRequestError, match=words) as caught:
            message(server, [{"role": "user", "content": content}])
        assert caught.value.body["error"]["type"] == "invalid_request_error"
    stranger = anthropic.Anthropic(base_url=server.url, api_key="wrong")
    with stranger, pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        stranger.messages.count_tokens(model="m", messages=ASK)
    picture = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]
    for options, words in (
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"input": picture}, "only text is served"),
        ({"tools": [{"type": "custom", "name": "patch"}]}, "offer a function"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            respond(server, **options)
    with pytest.raises(openai.NotFoundError, match="POST /v1/messages"):
        server.client.embeddings.create(model="m", input="a")

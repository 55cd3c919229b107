"""One request cannot stall, starve, end or spy on the others."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from spmd.io.resolve import resolve
from support import jobs, tiny
from support.jobs import until
from support.servers import family_model, metrics, serving

# Each step takes longer, by its rows, and its rows are written to a file.
LOGGED = """
import os, runpy, time
from spmd.executor.runner import Runner
submit, log = Runner.submit, open(os.environ["STEPS"], "a", 1)
def logged(self, step):
    rows = sum(len(segment.tokens) for segment in step.batch)
    print(rows, file=log)
    time.sleep(0.05 + rows * float(os.environ["ROW_SECONDS"]))
    submit(self, step)
Runner.submit = logged
runpy.run_module("spmd.serve", run_name="__main__")
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return family_model(tmp_path_factory.mktemp("isolation") / "m", "qwen")


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as server:
        yield server


@contextmanager
def slow_server(model, steps, row_seconds, *flags):
    environment = {"STEPS": str(steps), "ROW_SECONDS": str(row_seconds)}
    with serving(model, *flags, ranks=None, start=("-c", LOGGED), **environment) as server:
        server.steps = lambda: list(map(int, steps.read_text().split()))
        yield server


def complete(server, prompt="a", **body):
    options = {"stream": body.pop("stream", False), "extra_body": body}
    return server.client.completions.create(model="any", prompt=prompt, **options)


def cached(server, prompt, **body):
    return complete(server, prompt, max_tokens=1, **body).usage.prompt_tokens_details.cached_tokens


def test_a_one_token_request_waits_at_most_three_steps(model, tmp_path):
    endless = {"max_tokens": 4000, "ignore_eos": True, "stream": True}
    crowds = [
        {"prompt": "a", "n": 128},
        {"prompt": [[n] * 300 for n in range(128)]},
        {"prompt": [7] * 4000},
    ]
    with slow_server(model, tmp_path / "steps", 0.0005) as server, ThreadPoolExecutor() as pool:
        for body in crowds:
            start = len(server.steps())
            other = pool.submit(complete, server, **body, **endless)
            until(lambda: len(server.steps()) > start + 2)  # noqa: B023
            before = len(server.steps())
            complete(server, "Hello", max_tokens=1)
            assert len(server.steps()) - before <= 3
            other.result().close()
            until(lambda: not metrics(server)["spmd_requests_running"])


def test_a_long_prompt_goes_in_short_steps_while_another_streams(model, tmp_path):
    with slow_server(model, tmp_path / "steps", 0.01) as server:
        with complete(server, max_tokens=4000, ignore_eos=True, stream=True):
            complete(server, [7] * 200, max_tokens=1)
            assert 8 < max(server.steps()) <= 50  # half a second's worth
        until(lambda: not metrics(server)["spmd_requests_running"])
        complete(server, [8] * 100, max_tokens=1)
        assert server.steps()[-1] == 100


def test_the_most_logprobs_stay_within_the_stated_memory(server):
    def peak():
        (root,) = (p for p in jobs.members(server.job.mark) if p.environ().get("PMIX_RANK") == "0")
        status = open(f"/proc/{root.pid}/status").read()  # noqa: PTH123, SIM115
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    body = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True}
    body |= {"n": 128, "logprobs": True, "top_logprobs": 20}
    with pytest.raises(openai.BadRequestError, match="max_tokens of 390 or less"):
        server.client.post("/chat/completions", body=body | {"max_tokens": 391}, cast_to=str)
    before = peak()
    reply = server.client.post("/chat/completions", body=body | {"max_tokens": 39}, cast_to=str)
    assert json.loads(reply)["usage"]["completion_tokens"] == 128 * 39
    assert peak() - before < 50e6  # a tenth of the most, and the KV cache that it touches


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": " " * 4_000_000}, "more than 4096 tokens"),
        (
            {
                "response_format": {
                    "type": "json_object",
                    "schema": {"required": list(map(str, range(25_000)))},
                }
            },
            "2000 objects and names",
        ),
        ({"n": 128, "logit_bias": dict.fromkeys(range(3000), 1)}, "biases"),
    ],
    ids=["spaces", "required", "biases"],
)
def test_what_would_take_long_is_refused(server, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete(server, **body)


def test_chats_of_many_users_stay_cached_by_default(server):
    chats = [[user] * 2000 for user in range(32)]
    with ThreadPoolExecutor(32) as pool:
        assert set(pool.map(lambda chat: cached(server, chat), chats)) == {0}
        later = pool.map(lambda chat: cached(server, [*chat, *range(50)]), chats)
        assert min(later) > 0.95 * 2050


def test_users_and_salts_share_no_pages(server):
    owners = [{}, {"user": "a"}, {"user": "b"}, {"cache_salt": "a"}, {"safety_identifier": "a"}]
    assert [cached(server, [200] * 70, **owner) for owner in owners * 2] == [0] * 5 + [64] * 5


def test_parts_of_characters_stay_apart_in_logprobs(server):
    (choice,) = complete(server, logprobs=20, max_tokens=8, ignore_eos=True, seed=1).choices
    assert {len(top) for top in choice.logprobs.top_logprobs} == {20}
    names = {name for top in choice.logprobs.top_logprobs for name in top}
    assert any(name.startswith("bytes:\\x") for name in names) and "\ufffd" not in "".join(names)


def test_special_tokens_can_stop_an_answer(server):
    for stop in ({"stop": "<|im_start|>"}, {"stop_token_ids": [257]}):
        done = complete(server, logit_bias={257: 100}, **stop)
        assert (done.choices[0].finish_reason, done.usage.completion_tokens) == ("stop", 1)


@pytest.mark.parametrize("quant", ["bf16", jobs.thorough("q8_0")])
def test_logits_that_are_not_finite_fail_only_their_request(tmp_path, quant):
    tensors, fatal = tiny.weights(tiny.BASE), 77
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][fatal, 0] = 50
    tensors["model.layers.0.input_layernorm.weight"][0] = 3e38
    model = resolve(str(tiny.write_checkpoint(tmp_path / "m", tensors=tensors)), quant)
    good = {"max_tokens": 150, "seed": 1, "ignore_eos": True, "logit_bias": {fatal: -100}}
    with serving(model) as server:
        expected = complete(server, **good).choices[0].text
        with complete(server, stream=True, **good) as beside:
            echo = {"echo": True, "logprobs": 1}
            for options in ({}, {"logprobs": 2, "top_p": 0.9}, {"stream": True}, echo):
                with pytest.raises(openai.InternalServerError, match="not finite"):
                    complete(server, [1, fatal, 2], **options)
            assert "".join(chunk.choices[0].text for chunk in beside) == expected
        assert complete(server, **good).choices[0].text == expected

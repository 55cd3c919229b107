"""Guards, limits, rude clients, and starting and stopping."""

import asyncio
import http.client
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from support import jobs
from support.crowd import crowd
from support.jobs import until
from support.servers import family_model, metrics, serving

ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
# Each step takes a while, and is counted in a file.
SLOW = """
import os, runpy, time
from spmd.engine.engine import Engine
step, log = Engine.step, open(os.environ["STEPS"], "ab", 0)
Engine.step = lambda self: (log.write(b"."), time.sleep(0.1), step(self))[2]
runpy.run_module("spmd.serve", run_name="__main__")
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return family_model(tmp_path_factory.mktemp("conduct") / "m", "qwen")


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--allow-origin", "http://Localhost:3000/") as server:
        yield server


def send(server, path, body=None, method=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
    return connection


def status(*request, **headers):
    with closing(send(*request, **headers)) as connection:
        response = connection.getresponse()
        text = response.read()
    assert response.status < 400 or json.loads(text)["error"]["message"]
    return response.status


def ranks(server):
    return psutil.Process(server.job.pid).children()


def test_other_origins_and_host_names_are_refused(server):
    short, own = ("/v1/completions", {"prompt": "a", "max_tokens": 1}), urlsplit(server.url)
    assert own.hostname == "127.0.0.1"
    for origin in ("http://other.test", "null", "http://127.0.0.1:1"):
        assert status(server, *short, Origin=origin) == 403
    assert status(server, *short, Host="other.test", Origin="http://other.test") == 403
    assert status(server, *short, Origin=server.url) == 200
    assert status(server, *short, Host=f"localhost:{own.port}") == 200
    with closing(send(server, short[0], None, "OPTIONS", Origin="http://localhost:3000")) as asked:
        assert asked.getresponse().headers["Access-Control-Allow-Origin"] == "http://localhost:3000"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b'\xef\xbb\xbf{"prompt": "a",\r\n"max_tokens": 1, "stop": null}\r\n', 200),
        (b"", 400),
        (b"[1]", 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": []}', 400),
        (b'{"prompt": [-1]}', 400),
        (b'{"prompt": [300]}', 400),
        (b'{"prompt": "a", "temperature": 1e999}', 400),
        (b'{"prompt": "a", "user": ' + b"[" * 100_000, 400),
        (b" " * (5 << 20), 413),
        ([b" " * (1 << 20)] * 5, 413),  # in chunks, with no length given
    ],
    ids=lambda each: str(each)[:30],
)
def test_bodies(server, body, expected):
    assert status(server, "/v1/completions", body) == expected


def test_unknown_paths(server):
    assert status(server, "/v1/embeddings", {}) == 404
    assert status(server, "/v1/completions") == 405


def test_a_reader_that_never_reads_holds_nobody_up(server):
    body = ENDLESS | {"stream": True, "logprobs": 20, "n": 8, "max_tokens": 900}
    before = metrics(server)["spmd_generated_tokens_total"]
    with closing(send(server, "/v1/completions", body)) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        assert status(server, "/v1/completions", {"prompt": "a"}) == 200
        until(lambda: metrics(server)["spmd_generated_tokens_total"] >= before + 8 * 900)


def test_a_crowd_gets_right_answers_and_memory_stays_flat(server):
    asyncio.run(crowd(server.url, 300))
    before = [rank.memory_info().rss for rank in ranks(server)]
    ends = asyncio.run(crowd(server.url, 2000))
    assert not ends["wrong"] and min(ends["refused"], ends["left"]) > 70 and ends.total() == 2000
    until(lambda: metrics(server)["spmd_cache_use_ratio"] == 0)
    for rank, earlier in zip(ranks(server), before, strict=True):
        assert rank.memory_info().rss < earlier + 15e6


def test_idle_ranks_sleep(server):
    time.sleep(0.6)
    before = [sum(rank.cpu_times()[:2]) for rank in ranks(server)]
    time.sleep(2)
    used = [
        sum(rank.cpu_times()[:2]) - then for rank, then in zip(ranks(server), before, strict=True)
    ]
    assert len(used) == 2 and max(used) < 0.05 * 2


def test_leaving_a_full_queue_a_key_and_stopping(model, tmp_path):
    steps, key = tmp_path / "steps", {"Authorization": "Bearer sesame"}
    flags, environment = (
        ("--batch", 1, "--queue", 1),
        {"STEPS": str(steps), "SPMD_API_KEY": "sesame"},
    )
    with serving(model, *flags, key="sesame", start=("-c", SLOW), **environment) as server:
        assert [status(server, path) for path in ("/health", "/metrics", "/v1/models")] == [
            200,
            401,
            401,
        ]
        assert status(server, "/v1/models", Authorization="Bearer sesamé") == 401
        for prompt in ("a", "b" * 3000):
            for stream in (False, True):
                start, body = steps.stat().st_size, ENDLESS | {"prompt": prompt, "stream": stream}
                with closing(send(server, "/v1/completions", body, **key)):
                    until(lambda: steps.stat().st_size > start + 1)  # noqa: B023
                left_at = steps.stat().st_size
                until(lambda: not metrics(server)["spmd_cache_use_ratio"])
                assert steps.stat().st_size <= left_at + 1

        def ask():
            with pytest.raises(openai.APIError, match="the server is stopping"):
                list(
                    server.client.completions.create(
                        model="", prompt="", extra_body=ENDLESS, stream=True
                    )
                )

        with ThreadPoolExecutor() as pool:
            asked = [pool.submit(ask) for _ in range(2)]
            until(
                lambda: (
                    metrics(server)["spmd_requests_waiting"]
                    == metrics(server)["spmd_requests_running"]
                    == 1
                )
            )
            assert status(server, "/v1/completions", ENDLESS, **key) == 429
            (root,) = (each for each in ranks(server) if each.environ()["PMIX_RANK"] == "0")
            root.send_signal(signal.SIGTERM)
            assert [each.result() for each in asked] == [None, None]
        assert server.job.wait(10) == 0
    assert server.log.endswith("spmd: stopped\n") and "sesame" not in server.log


def test_bad_addresses_are_reported_before_the_model_loads():
    start = ("-m", "spmd.serve", "--model", "absent.h5")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = jobs.python(*start, "--port", taken.getsockname()[1], ranks=2)
        assert "Address already in use" in jobs.refusal(command)
    assert "SPMD_API_KEY" in jobs.refusal(jobs.python(*start, "--host", "0.0.0.0"))
    assert "empty" in jobs.refusal(jobs.python(*start, "--host", "0.0.0.0", "--api-key", " "))

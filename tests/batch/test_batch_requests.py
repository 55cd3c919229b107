"""What a line can ask for, in our own form and in OpenAI's."""

import json

import jsonschema
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from support import batches, jobs, servers

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Rome", "Oslo", "Cairo"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["city", "age"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
CALL = {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]}
CALL |= {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 300}
HI = {"messages": [{"role": "user", "content": "hi"}]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return servers.family_model(tmp_path_factory.mktemp("qwen") / "model", "qwen")


def command(model, folder, lines, *flags, ranks=None):
    (folder / "in").write_text("".join(json.dumps(line) + "\n" for line in lines))
    files = "--model", model, "--input", folder / "in", "--output", folder / "out"
    flags += "--seed", 1, "--json", "--exact"
    return jobs.python("-m", "spmd.infer", *files, *flags, ranks=ranks)


def results(folder):
    lines = list(map(json.loads, (folder / "out").read_bytes().splitlines()))
    found = {line.get("custom_id", line["id"]): line for line in lines}
    assert len(found) == len(lines)
    return found


def openai_line(id, body, url="/v1/chat/completions"):
    return {"custom_id": id, "method": "POST", "url": url, "body": {"model": "m"} | body}


def test_both_forms_are_answered_and_mended(model, tmp_path):
    raw = {"prompt": "once", "temperature": 0}
    lines = [
        {"id": 3.0, **raw, "raw": True, "max_tokens": 8.0, "metadata": {"row": [1.5, None]}},
        {"id": "scored", "prompt": [5, 6, 7], "n": 2, "prompt_logprobs": 1},
        {"id": "call", **HI, **CALL},
        {"id": "bad", "prompt": "hi", "max_token": 2, "metadata": 0},
        openai_line("text", raw | {"logprobs": 1}, "/v1/completions") | {"metadata": "mine"},
        openai_line("chat", HI | CALL | {"n": 2, "metadata": {"k": "v"}}),
        openai_line("hot", HI | {"temperature": -1}),
        openai_line("url", {"input": "hi"}, "/v1/embeddings"),
        *(openai_line(f"same {n}", {"prompt": "again"}, "/v1/completions") for n in range(3)),
    ]
    flags = "--max-tokens", 8, "--replicas", 2
    start = command(model, tmp_path, lines, *flags, ranks=2)
    done = jobs.run(start, check=False)
    assert json.loads(done.stdout)["errors"] == 3, done.stderr
    found = results(tmp_path)
    metadata = {id: each["metadata"] for id, each in found.items() if "metadata" in each}
    assert metadata == {3: {"row": [1.5, None]}, "bad": 0, "text": "mine", "chat": {"k": "v"}}
    first, second = found["scored"]["choices"]
    assert found["scored"]["token_ids"] == first["token_ids"] != second["token_ids"]
    assert [each and each["id"] for each in found["scored"]["prompt_logprobs"]] == [None, 6, 7]
    jsonschema.validate(json.loads(found["call"]["tool_calls"][0]["function"]["arguments"]), SCHEMA)

    bodies = {id: each["response"]["body"] for id, each in found.items() if "response" in each}
    (text,) = Completion.model_validate(bodies["text"]).choices
    assert text.text == found[3]["text"] and len(text.logprobs.tokens) == 8
    chat = ChatCompletion.model_validate(bodies["chat"])
    assert [each.message.tool_calls[0].function.name for each in chat.choices] == ["f", "f"]
    assert found["chat"]["error"] is None and found["chat"]["response"]["status_code"] == 200
    assert found["hot"]["response"]["status_code"] == 400
    assert "temperature" in bodies["hot"]["error"]["message"]
    assert found["url"]["error"]["message"].startswith("line 8: its url must be")
    assert len({bodies[f"same {n}"]["choices"][0]["text"] for n in range(3)}) == 3

    lines[3], lines[6:8] = {"id": "bad", "prompt": "hi"}, [openai_line("hot", HI)]
    start = command(model, tmp_path, lines, "--max-tokens", 8)
    assert json.loads(jobs.run(start).stdout)["resumed"] == 8
    mended = results(tmp_path)
    assert {id for id in found if found[id] != mended.get(id)} == {"bad", "hot", "url"}


def test_extraction_is_killed_and_resumed_on_other_ranks(model, tmp_path):
    lines = [
        {"id": n, "prompt": f"Person {n % 20}", "response_format": FORMAT, "metadata": {"row": n}}
        for n in range(200)
    ]
    with jobs.started(command(model, tmp_path, lines, "--batch", 4)) as job:
        jobs.until(lambda: batches.count_results(tmp_path / "out") >= 60)
        job.kill()
        job.communicate()
    # Some repeats are removed, to see that other ranks give them the same samples.
    written = (tmp_path / "out").read_bytes().splitlines(keepends=True)
    (tmp_path / "out").write_bytes(b"".join(written[:20] + written[40:])[:-25])
    resume = command(model, tmp_path, lines, "--plan", "tensor", ranks=2)
    assert 0 < json.loads(jobs.run(resume).stdout)["resumed"] < 200
    found = results(tmp_path)
    assert sorted(found) == list(range(200))
    for id, result in found.items():
        jsonschema.validate(json.loads(result.get("content", result["text"])), SCHEMA)
        assert result["metadata"] == {"row": id}
    assert len({found[n]["text"] for n in range(0, 200, 20)}) > 5
    assert all(found[each["id"]] == each for each in map(json.loads, written[20:40]))


def test_the_templates_flags_and_prompt_logprobs_serve_both_forms(model, tmp_path):
    asked = HI | {"prompt_logprobs": 0, "max_tokens": 0}
    lines = [asked | {"id": "own"}, openai_line("theirs", asked)]
    flags = "--reasoning-effort", "low", "--template-arg", "nudge=Well"
    jobs.run(command(model, tmp_path, lines, *flags))
    found = results(tmp_path)
    own, theirs = found["own"], found["theirs"]["response"]["body"]
    tokens = [
        each[str(n["id"])]
        for n, each in zip(own["prompt_logprobs"][1:], theirs["prompt_logprobs"][1:], strict=True)
    ]
    assert "".join(each["decoded_token"] for each in tokens).endswith("Welllow")

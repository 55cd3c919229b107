import json
import signal
import subprocess
import time

import psutil
import pytest

from support import batches, jobs, tiny

SHORT = ("--max-tokens", 6, "--seed", 1, "--ignore-eos")


@pytest.fixture
def files(tmp_path):
    return tmp_path / "requests.jsonl", tmp_path / "results.jsonl"


def write(path, count):
    lines = (json.dumps({"id": n, "prompt": f"question {n}"}) for n in range(count))
    path.write_text("\n".join(lines) + "\n")


def command(model, files, *flags, ranks=None, launch=jobs.python):
    paths = "--model", model, "--input", files[0], "--output", files[1]
    return launch("-m", "spmd.infer", *paths, *flags, ranks=ranks)


def results(path):
    lines = list(map(json.loads, path.read_text().splitlines()))
    assert len({line["id"] for line in lines}) == len(lines)
    return {line["id"]: line for line in lines}


def test_good_lines_are_answered_and_bad_ones_named(model_file, files):
    lines = [
        '\ufeff{"prompt": "hi"}',
        "",
        '{"id": "chat", "messages": [{"role": "user", "content": "hi"}], "logprobs": 1}',
        '{"id": 7, "prompt": "hi", "max_tokens": 2, "stop": "zzz", "seed": 1, "top_p": null}',
        '{"prompt": "hi"',
        '{"prompt": "hi", "max_token": 2}',
        '{"prompt": "hi", "temperature": -1}',
        '{"prompt": 5}',
        '{"messages": [{"content": "hi"}]}',
        json.dumps({"prompt": "x" * 900}),
        '{"prompt": "\\ud800"}',
        "[" * 100_000,
    ]
    files[0].write_bytes("\r\n".join(lines).encode() + b'\r\n{"prompt": "\xff"}')
    done = jobs.run(command(model_file(), files, *SHORT, "--json"), check=False)
    summary = json.loads(done.stdout)
    assert done.returncode == 1 and "9 of 12 requests failed" in done.stderr
    found, (alone,) = results(files[1]), jobs.infer(model_file(), "--prompt", "hi", *SHORT)
    assert found["request-1"]["text"] == found["chat"]["text"] == alone["text"]
    assert found[7]["token_ids"] == alone["token_ids"][:2] and len(found["chat"]["logprobs"]) == 6
    errors = {each["line"]: each["error"] for each in found.values() if "error" in each}
    assert sorted(errors) == list(range(5, 14)) and summary["errors"] == 9
    assert errors[6] == "line 6: there is no option 'max_token'" and "temperature" in errors[7]


@pytest.mark.thorough
def test_a_killed_job_goes_on_with_nothing_lost_or_doubled(model_file, files, tmp_path):
    write(files[0], 1500)
    whole = files[0], tmp_path / "whole.jsonl"
    jobs.run(command(model_file(), whole, *SHORT))
    start = command(model_file(), files, *SHORT, "--plan", "pipeline", "--batch", 2, ranks=2)
    for number in (signal.SIGKILL, signal.SIGTERM):
        before = files[1].stat().st_size if files[1].exists() else 0
        with jobs.started(start) as job:
            while not files[1].exists() or files[1].stat().st_size < before + 5000:
                assert job.poll() is None
                time.sleep(0.005)
            ranks = psutil.Process(job.pid).children()
            for rank in ranks:
                rank.suspend()
            assert "another job is writing" in jobs.refusal(command(model_file(), files, *SHORT))
            for rank in ranks:
                rank.send_signal(number)
                rank.resume() if number == signal.SIGTERM else None
            job.communicate()
            assert job.returncode != 0
        files[1].write_bytes(files[1].read_bytes()[:-25])
    files[0].write_bytes(files[0].read_bytes().replace(b"\n", b"\r\n\r\n"))
    summary = json.loads(jobs.run([*start, "--json"]).stdout)
    assert 0 < summary["resumed"] < 1500 and results(files[1]) == results(whole[1])


def test_another_job_never_touches_the_results(model_file, files):
    write(files[0], 3)
    jobs.run(command(model_file(), files, *SHORT))
    before = files[1].read_bytes()
    other = command(model_file("qwen3"), files, *SHORT, "--replicas", 2, ranks=2)
    assert "another model" in jobs.refusal(other)
    assert "another top_k" in jobs.refusal(command(model_file(), files, *SHORT, "--top-k", 3))
    (template := files[0].with_name("chat.jinja")).write_text("{{ messages }}")
    other = command(model_file(), files, *SHORT, "--chat-template", template)
    assert "another --chat-template" in jobs.refusal(other)
    assert "same file" in jobs.refusal(command(model_file(), [files[1]] * 2))
    assert "cannot be resumed" in jobs.refusal(command(model_file(), files[::-1]))
    files[0].write_text('{"id": 0, "prompt": "another"}')
    assert "another input" in jobs.refusal(command(model_file(), files, *SHORT))
    assert files[1].read_bytes() == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"id": "a"}\n\n{"id": "a"}', "lines 1 and 3 have the id 'a'"),
        ('{"prompt": "hi"}'.encode("utf-16"), "UTF-16"),
        (b'[\n{"prompt": "hi"}\n]', "one JSON array"),
    ],
)
def test_files_that_cannot_be_used(model_file, files, content, cause):
    files[0].write_bytes(content)
    assert cause in jobs.refusal(command(model_file(), files, ranks=2))


def test_replicas_and_parts_give_the_same_results(model_file, files, tmp_path):
    write(files[0], 90)
    model, flags = model_file("llama", "q8_0"), (*SHORT, "--exact", "--batch", 4, "--json")
    copies = command(model, files, *flags, "--replicas", 2, "--plan", "tensor", ranks=3)
    assert json.loads(jobs.run(copies).stdout)["replicas"] == 2
    joined = {}
    for part in (1, 2):
        own = files[0], tmp_path / f"{part}.jsonl"
        jobs.run(command(model, own, *flags, "--part", f"{part}/2"))
        assert len(results(own[1])) == 45
        joined |= results(own[1])
    assert joined == results(files[1])


@pytest.mark.alone
def test_hosts_on_a_slow_link_each_take_a_copy(model_file, files):
    write(files[0], 200)
    with jobs.network([1, 1], "100mbit") as launch:
        done = jobs.run(command(model_file(), files, *SHORT, "--json", launch=launch))
    assert json.loads(done.stdout)["replicas"] == 2 and len(results(files[1])) == 200


def test_sed_during_a_job_loses_nothing(model_file, files):
    write(files[0], 400)
    with jobs.started(command(model_file(), files, *SHORT, "--batch", 1)) as job:
        jobs.until(lambda: batches.count_results(files[1]))
        psutil.Process(job.pid).suspend()
        assert batches.count_results(files[1]) < 400
        subprocess.run(["sed", "-i", "1s/length/edited/", files[1]], check=True)
        psutil.Process(job.pid).resume()
        assert "has all 400 results" in job.communicate()[1]
    found = results(files[1])
    assert sorted(found) == list(range(400)) and found[0]["finish_reason"] == "edited"


def test_failed_lines_fail_a_resumed_job_too_and_cause_no_restart(model_file, files, tmp_path):
    files[0].write_text('{"id": "good", "prompt": "hi"}\n{"id": "bad", "prompt": "hi\n')
    assert "1 of 2 requests failed" in jobs.refusal(command(model_file(), files, *SHORT))
    before = files[1].read_bytes()
    assert {id: "error" in each for id, each in results(files[1]).items()} == {
        "good": False,
        "bad": True,
    }
    (hosts := tmp_path / "hosts").write_text("localhost slots=2\n")
    flags = command(model_file(), files, *SHORT)[3:]
    done = jobs.run(
        [jobs.LAUNCH, "--hostfile", hosts, "--restarts", "2", "infer", *flags], check=False
    )
    assert done.returncode == 1 and done.stderr.count("1 of 2 requests failed") == 1
    assert "spmd: restart" not in done.stderr and files[1].read_bytes() == before


def test_logits_that_are_not_finite_fail_only_their_line(files, tmp_path):
    tensors, (fatal,) = tiny.weights(tiny.BASE), tiny.byte_tokenizer().encode("#").ids
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][fatal, 0] = 50
    tensors["model.layers.0.input_layernorm.weight"][0] = 3e38
    model = tiny.write_checkpoint(tmp_path / "m", tensors=tensors)
    flags = "--quant", "bf16", "--max-tokens", 1
    files[0].write_text('{"id": 0, "prompt": "#"}\n{"id": 1, "prompt": "hi"}')
    assert "1 of 2 requests failed" in jobs.refusal(command(model, files, *flags))
    assert "not finite" in results(files[1])[0]["error"] and results(files[1])[1]["token_ids"]
    alone = jobs.python("-m", "spmd.infer", "--model", model, "--prompt", "#", *flags)
    assert "not finite" in jobs.refusal(alone)

import json
import re

import pytest

from support import jobs

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a helpful assistant. Be brief, and be kind."
SHORT = ("--max-tokens", 12, "--ignore-eos")


def test_json_reports_the_answer_and_every_rank(model_file):
    (answer,) = jobs.infer(model_file(), "--prompt", "hi", *SHORT, "--draft", "none", ranks=2)
    assert (len(answer["token_ids"]), answer["finish_reason"]) == (12, "length")
    assert min(answer["prefill_tok_s"], answer["decode_tok_s"]) > 0
    sums = 5 * 96 * 4  # the embedding, and two for each layer
    for rank in answer["ranks"]:
        assert sums < rank["sent_bytes"] < sums + 600 and sums < rank["recv_bytes"] < sums + 600
        assert min(rank[key] for key in ("compute_ms", "sync_ms", "threads", "peak_rss_bytes")) > 0
        assert 0.4 < rank["mapped_bytes"] / model_file().stat().st_size < 0.6


@pytest.mark.parametrize("stats", [False, True])
def test_only_the_answer_goes_to_standard_output(model_file, stats):
    flags = ("--model", model_file(), "--prompt", "- hi", "--seed", 1, *SHORT)
    (answer,) = jobs.infer(*flags[1:])
    done = jobs.run(jobs.python("-m", "spmd.infer", *flags, *["--stats"] * stats))
    assert done.stdout == answer["text"].replace("\r", "\n") + "\n"
    assert re.search(r"rank +host +device +threads +kernels +layers +MB", done.stderr)
    assert (
        len(re.findall(r"token +\d+ +compute .* sync .* sent .* received", done.stderr))
        == 12 * stats
    )


def test_a_chat_under_mpirun_shows_its_prompt_and_waits_for_each_turn(model_file):
    command = jobs.python("-m", "spmd.infer", "--model", model_file(), "--json", *SHORT, ranks=2)
    with jobs.started(command) as job:
        while "Ctrl-D" not in job.stderr.readline():
            assert job.poll() is None
        for _ in range(3):
            assert job.stderr.read(2) == "> "
            print("hi", file=job.stdin, flush=True)
            assert len(json.loads(job.stdout.readline())["token_ids"]) == 12
        job.communicate()


def test_a_seed_fixes_the_answer_at_any_thread_count(model_file):
    answers = [
        jobs.infer(model_file(), "--prompt", "hi", *SHORT, "--seed", seed, "--threads", threads)[0]
        for seed, threads in [(1, 1), (1, 3), (2, 1)]
    ]
    assert answers[0]["token_ids"] == answers[1]["token_ids"] != answers[2]["token_ids"]


def test_generation_ends_with_the_context_and_yields_only_ids_that_have_text(model_file):
    flags = ("--raw", "--prompt", "hi", "--ignore-eos", "--temperature", 50, "--context", 300)
    (answer,) = jobs.infer(model_file(), *flags)
    assert (len(answer["token_ids"]), answer["finish_reason"]) == (298, "length")
    assert max(answer["token_ids"]) < 259


def test_a_prompt_file_saved_on_windows_gives_the_same_prompt(model_file, tmp_path):
    (tmp_path / "prompt.txt").write_bytes("\ufeffone\r\ntwo é\r\n\r\n".encode())
    (saved,) = jobs.infer(model_file(), "--prompt-file", tmp_path / "prompt.txt", *SHORT)
    (typed,) = jobs.infer(model_file(), "--prompt", "one\ntwo é", *SHORT)
    assert saved["prompt_token_ids"] == typed["prompt_token_ids"]


def test_a_chat_remembers_and_keeps_its_cache(model_file):
    lines = "\ufeffMy name is Zelda. Say hello.\r\n\r\nWhat is my name?"
    flags = ("--temperature", 0, "--max-tokens", 80, "--system", SYSTEM)
    first, second = jobs.infer(model_file(SMOLLM2), *flags, ranks=2, stdin=lines)
    history = first["prompt_token_ids"] + first["token_ids"]
    assert first["finish_reason"] == "stop"
    assert second["prompt_token_ids"][: len(history)] == history
    assert second["cached_tokens"] == (len(history) - 1) // 32 * 32 > 0
    turns = [SYSTEM, "My name is Zelda. Say hello.", first["text"], "What is my name?"]
    roles = ["system", "user", "assistant", "user"]
    whole = "".join(map("<|im_start|>{}\n{}<|im_end|>\n".format, roles, turns))
    raw = ("--raw", "--prompt", whole + "<|im_start|>assistant\n")
    (cold,) = jobs.infer(model_file(SMOLLM2), *flags[:4], *raw, ranks=2)
    assert cold["token_ids"] == second["token_ids"]


def test_a_stop_string_ends_the_answer(model_file):
    flags = (
        "--raw",
        "--prompt",
        "1, 2, 3, 4,",
        "--temperature",
        0,
        "--stop",
        "-x",
        "--stop",
        ", 8",
    )
    (answer,) = jobs.infer(model_file(SMOLLM2), *flags)
    assert (answer["text"], answer["finish_reason"]) == (" 5, 6, 7", "stop")


def check_trace(model, path, slack_us, **launch):
    jobs.infer(model, "--prompt", "hi", *SHORT, "--plan", "pipeline", "--trace", path, **launch)
    events = json.loads(path.read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["name"] == "Matmul"} == {0, 1}
    sends, receipts = ([e for e in events if e["name"] == name] for name in ("Send", "Receive"))
    assert len(sends) >= 12
    for send, receipt in zip(sends, receipts, strict=True):
        assert send["ts"] < receipt["ts"] + receipt["dur"] + slack_us


def test_a_trace_has_every_ranks_ops_and_waits_on_one_clock(model_file, tmp_path):
    for _ in range(2):  # a trace may replace an earlier one
        check_trace(model_file(), tmp_path / "trace.json", slack_us=0, ranks=2)


@pytest.mark.alone
def test_a_trace_lines_up_the_clocks_of_hosts(model_file, tmp_path):
    with jobs.network([1, 1]) as launch:
        check_trace(model_file(), tmp_path / "trace.json", slack_us=1000, launch=launch)


def test_a_checkpoint_folder_is_repacked_and_kernels_compiled_once(checkpoint, tmp_path):
    command = jobs.python(
        "-m",
        "spmd.infer",
        "--model",
        checkpoint(),
        "--quant",
        "f16",
        "--plan",
        "tensor",
        "--prompt",
        "hi",
        *SHORT,
        ranks=2,
    )
    first, second = (jobs.run(command, SPMD_CACHE=str(tmp_path)) for _ in range(2))
    assert (first.stderr.count("Compiling"), second.stderr.count("Compiling")) == (1, 0)
    assert len(list((tmp_path / "models").iterdir())) == 1


@pytest.mark.parametrize("command", ["infer", "repack", "bench", "plan", "doctor"])
def test_help_is_printed_once(command):
    done = jobs.run(jobs.python("-m", f"spmd.{command}", "--help", ranks=3))
    assert done.stdout.count("Usage:") == 1

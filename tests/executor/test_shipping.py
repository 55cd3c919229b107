"""Ranks that lack the model."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.io import byte_ranges
from spmd.io.model_file import Manifest
from support import jobs, tiny
from support.batches import read_results, write_requests

# Unlimited links are as fast as the processors, and would seem to change whenever those are busy.
STEADY_LINKS = """
import runpy
from spmd.topology import link_survey
link_survey.MAX_DRIFT = 1e9
runpy.run_module("spmd.infer", run_name="__main__")
"""
# Only rank 0 sees the model, and it says how many bytes of it it has sent.
LACKING = """
import atexit, os, runpy, sys
from spmd.io import model_file, verified_reads
model_file.Manifest.open_if_here = lambda self: None
read, sent = verified_reads.VerifiedReader.read, []
verified_reads.VerifiedReader.read = lambda *args: (sent.append(read(*args)), sent[-1])[1]
if os.environ["PMIX_RANK"] == "0":
    atexit.register(lambda: print(f"[{sum(map(len, sent))} bytes]", file=sys.stderr))
runpy.run_module("spmd.infer", run_name="__main__")
"""
SHORT = "--prompt", "hi", "--seed", 1, "--max-tokens", 12
pairs = st.lists(st.tuples(st.integers(0, 60), st.integers(1, 9)).map(np.cumsum), max_size=8)


@given(pairs, pairs, st.integers(1, 20))
def test_ranges_act_as_sets(some, others, most):
    def members(ranges):
        return [n for start, stop in ranges for n in range(start, stop)]

    left = byte_ranges.without(byte_ranges.union(some), byte_ranges.union(others))
    assert members(left) == sorted(set(members(some)) - set(members(others)))
    batches = list(map(members, byte_ranges.batches(left, most)))
    assert batches == [members(left)[at : at + most] for at in range(0, len(members(left)), most)]


@pytest.mark.parametrize("cluster", [{"exact": True}, {"stages": 2, "experts": "whole"}], ids=str)
def test_shards_give_the_bits_of_the_file(model_file, cluster, fresh_cache, monkeypatch):
    monkeypatch.setenv("SPMD_CACHE", fresh_cache)
    cases = [(model_file(name, "q4"), tiny.TOKENS[:20]) for name in ("qwen3-moe", "deci")]
    own, sent = (jobs.logits(cases, ranks=4, cluster=cluster, is_shipped=s) for s in (False, True))
    np.testing.assert_array_equal(own, sent)


def test_only_what_is_missing_or_damaged_is_sent(model_file, fresh_cache, tmp_path):
    def start(shares):
        flags = "--model", model_file(), *SHORT, "--exact", "--plan", "tensor", "--shares", shares
        done = jobs.run(jobs.python("-c", LACKING, *flags, ranks=2), SPMD_CACHE=fresh_cache)
        texts.add(done.stdout)
        return int(re.search(r"\[(\d+) bytes", done.stderr)[1])

    def cache(*flags):
        done = jobs.run(jobs.python("-m", "spmd.doctor", "--json", *flags), SPMD_CACHE=fresh_cache)
        return [each for each in json.loads(done.stdout)["cache"] if each["kind"] == "shards"]

    texts, whole = set(), sum(size for _, size in Manifest.read(model_file()).extents.values())
    half, rest = start("1,1"), start("0,1")
    assert 0.4 * whole < half < 0.6 * whole and half + rest == whole
    (shard,) = (tmp_path / "cache").glob("shards/*/*.shard")
    journal = shard.with_suffix(".held")
    journal.write_bytes(journal.read_bytes()[:-9])  # as a kill would leave it
    assert start("0,1") == rest
    with shard.open("r+b") as file:
        file.seek(json.loads(journal.read_text().split()[0])["ranges"][0][0])
        file.write(b"damage")
    assert [start("0,1"), start("1,1")] == [half, 0] and len(texts) == 1
    assert [each["path"] for each in cache("--list-cache")] == [str(shard)]
    assert not cache("--clear-cache", "shards") and not shard.exists()


def test_a_replica_is_sent_its_tokenizer_and_its_draft(model_file, fresh_cache, tmp_path):
    flags = "--model", model_file(), "--input", write_requests(tmp_path, 8), "--output"
    jobs.run(jobs.python("-m", "spmd.infer", *flags, tmp_path / "one"))
    more = "--replicas", 2, "--draft", model_file("qwen3")
    jobs.run(
        jobs.python("-c", LACKING, *flags, tmp_path / "two", *more, ranks=2), SPMD_CACHE=fresh_cache
    )
    assert read_results(tmp_path / "two") == read_results(tmp_path / "one")


def test_a_damaged_model_is_not_passed_on(model_file, fresh_cache, tmp_path):
    model = shutil.copy(model_file(), tmp_path)
    with (tmp_path / "model.h5").open("r+b") as file:
        file.seek(Manifest.read(model_file()).extents["final_norm"].offset)
        file.write(b"damage")
    command = jobs.python("-c", LACKING, "--model", model, *SHORT, "--plan", "tensor", ranks=3)
    assert "is damaged in final_norm" in jobs.refusal(command, SPMD_CACHE=fresh_cache)


@pytest.mark.alone
def test_a_host_receives_its_shard_once_and_is_tuned(model_file, fresh_cache):
    def received():
        lines = subprocess.check_output([jobs.TESTNET, "bytes"], text=True).splitlines()
        return np.array([int(line.split()[2]) for line in lines[1:]])

    model, figures = model_file("HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0"), []
    hide = '[ "$(hostname)" = host0 ] || mount -t tmpfs none "$0"; exec "$@"'
    flags = (
        "--model",
        model,
        "--plan",
        "tensor",
        "--json",
        "--raw",
        "--prompt",
        "a",
        "--max-tokens",
        1,
    )
    with jobs.network([1] * 4) as launch:
        start, command = launch()[:-1], jobs.python("-c", STEADY_LINKS, *flags)
        hidden, runs = [*start, "sh", "-c", hide, model.parent, *command], []
        for forgets_shards in (False, False, True):
            if forgets_shards:
                shutil.rmtree(f"{fresh_cache}/shards")
            before = received()
            runs.append(jobs.run(hidden, SPMD_CACHE=fresh_cache))
            figures.append(received() - before)
    assert ["Tuning collectives" in run.stderr for run in runs] == [True, False, False]
    shards = np.array([rank["mapped_bytes"] for rank in json.loads(runs[1].stdout)["ranks"][1:]])
    assert (shards < figures[2]).all() and (figures[2] < 1.05 * shards).all()
    assert (figures[1] < 1e6).all()

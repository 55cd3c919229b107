"""What a multi-token head gains, and what a draft token costs, on one host and on two.

python benchmarks/mtp.py gain trained.h5  # repacked from train_mtp.py's checkpoint
python benchmarks/mtp.py cost model.h5  # any with a head, such as random_model.py's
"""

import statistics
import sys
import time
from collections import defaultdict
from itertools import product
from json import dumps, loads
from pathlib import Path

import cyclopts
from commands import output
from network import network, on_hosts

import spmd
from spmd.cli.display import print_table
from spmd.cli.job import job, lead
from spmd.config import ModelSettings, SamplingSettings
from spmd.engine.engine import Engine
from spmd.engine.mtp_drafter import MtpDrafter
from spmd.executor.runner import Runner
from spmd.parallel.config import ParallelConfig

app = cyclopts.App()
PROMPTS = "The planner", "A model file", "Each rank", "def load(", "class Cache:\n", "import json\n"
TOKENS, TEMPERATURES, REPEATS = 128, (0, 0.7), 20


@app.command(show=False)
def generate(model: Path, *, json: bool = True) -> None:
    """Runs on every rank. The contestants take turns, prompt by prompt."""
    # A tiny tokenizer's first quarter is only its single bytes.
    options = {"context": 512, "plan": "tensor", "device": "cpu", "mtp_vocabulary": "full"}
    llms = {how: spmd.LLM(model, draft=how, **options) for how in ("none", "ngram", "mtp")}
    answers = defaultdict(list)
    for temperature, (seed, prompt), how in product(TEMPERATURES, enumerate(PROMPTS), llms):
        sampling = {"temperature": temperature, "seed": seed, "max_tokens": TOKENS + 1}
        done = llms[how].generate(prompt, raw=True, ignore_eos=True, **sampling)
        answers[how, temperature].append(done)
        assert done.token_ids == answers["none", temperature][-1].token_ids
    rows = [
        (
            *key,
            f"{TOKENS / statistics.mean(TOKENS - each.drafted_tokens for each in own):.2f}",
            f"{statistics.harmonic_mean([each.decode_tok_s for each in own]):.1f}",
        )
        for key, own in answers.items()
    ]
    if llms["none"].rank == 0:
        print(dumps(rows))


@app.command(show=False)
def time_drafts(model: Path, *, json: bool = True) -> None:
    """Runs on every rank."""

    def work(runner: Runner) -> None:
        engine, drafter = Engine(runner), MtpDrafter(runner)
        request = engine.add([0] * 8, SamplingSettings(temperature=0, ignore_eos=True))
        engine._speculator, times = None, []
        for _ in range(REPEATS):
            started = time.perf_counter()
            engine.step()
            stepped = time.perf_counter()
            drafter.propose({request: []})
            times.append((stepped - started, time.perf_counter() - stepped))
        step_s, draft_s = map(statistics.median, zip(*times, strict=True))
        rows.append((placement, vocabulary, f"{step_s * 1e3:.2f}", f"{draft_s * 1e3:.2f}"))

    rows, common = [], {"draft": "mtp", "context": 512, "cluster": ParallelConfig(plan="tensor")}
    with job() as world:
        placements = ("split", "one") if world.size > 1 else ("one",)
        for placement, vocabulary in product(placements, ("full", "reduced")):
            head = {"mtp_placement": placement, "mtp_vocabulary": vocabulary}
            lead(world, ModelSettings(model=str(model), **common, **head), work)
        if world.is_root:
            print(dumps(rows))


def compare(command: str, model: Path, columns: list[str], two_hosts: bool) -> None:
    arguments = __file__, command, model.resolve()
    rows = [[1, *row] for row in loads(output(sys.executable, *arguments))]
    if two_hosts:
        with network(2, "1gbit"):
            rows += [[2, *row] for row in on_hosts(2, *arguments)]
    print_table(["hosts", *columns], rows, sys.stdout)


@app.command
def gain(model: Path, *, two_hosts: bool = True) -> None:
    compare("generate", model, ["--draft", "temperature", "tokens a step", "tokens/s"], two_hosts)


@app.command
def cost(model: Path, *, two_hosts: bool = True) -> None:
    compare("time-drafts", model, ["placement", "vocabulary", "step ms", "draft ms"], two_hosts)


if __name__ == "__main__":
    app()

"""Prints decode speed with speculation, for each kind of prompt.

Beside llama.cpp's and plain decoding, or on one host and on a pipeline of emulated hosts:

python benchmarks/speculation.py compare PEERS/bin model.gguf draft.gguf model.h5 draft.h5
python benchmarks/speculation.py pipeline model.h5 draft.h5
"""

import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from json import dumps, loads
from pathlib import Path
from statistics import median

import cyclopts
from commands import output
from network import network, on_hosts
from slow_motion import slow_motion

import spmd
from spmd.cli.display import print_table
from spmd.engine.request import Completion

app = cyclopts.App()
PROMPTS = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text())
TOKENS = 96
SYSTEM = "You are a helpful assistant."


def answer(llm: spmd.LLM, prompt: str, tokens: int = TOKENS) -> Completion:
    return llm.generate(prompt, system=SYSTEM, temperature=0, max_tokens=tokens)


def decode_rate(answers: list[Completion]) -> float:
    counts = [len(each.token_ids) - 1 for each in answers]
    return sum(counts) / sum(n / each.decode_tok_s for n, each in zip(counts, answers, strict=True))


@app.command
def ours(model: Path, draft: Path, *, rounds: int = 2, json: bool = True) -> None:
    """Runs on every rank. The contestants take turns, prompt by prompt."""
    drafts = {"none": "none", "auto": "auto", "model": str(draft)}
    llms = {
        name: spmd.LLM(model, draft=how, context=1024, plan="tensor")
        for name, how in drafts.items()
    }
    answers = defaultdict(list)
    for turn in range(rounds):
        for kind, prompts in PROMPTS.items():
            for prompt in prompts:
                for name in list(llms)[:: (-1) ** turn]:
                    answers[f"{kind} {name}"].append(answer(llms[name], prompt))
    if llms["none"].rank == 0:
        print(dumps({key: decode_rate(each) for key, each in answers.items()}))


@app.command
def stages(model: Path, draft: Path, tokens: int, rounds: int, *, json: bool = True) -> None:
    """Runs on every rank, each of which is a stage. Gives each round's speed, and the tokens."""
    rates, token_ids = defaultdict(list), []
    with spmd.LLM(model, draft=str(draft), context=1024, plan="pipeline", threads=1) as llm:
        for kind in ("edits", "chat") * rounds:
            answers = [answer(llm, prompt, tokens) for prompt in PROMPTS[kind]]
            rates[kind].append(decode_rate(answers))
            token_ids += [each.token_ids for each in answers]
        if llm.rank == 0:
            print(dumps([rates, token_ids]))


@app.command
def pipeline(
    model: Path,
    draft: Path,
    *,
    hosts: tuple[int, ...] = (1, 4),
    mbit: float = 100,
    tokens: int = 64,
    rounds: int = 3,
) -> None:
    """Prints the median tokens/s on so many hosts of one core, in slow motion."""
    rows, texts = [], set()
    for count in hosts:
        with slow_motion(count, mbit) as cluster:
            files = model.resolve(), draft.resolve()
            rates, token_ids = cluster.run(__file__, "stages", *files, tokens, rounds)
        texts.add(dumps(token_ids))
        cells = (f"{median(r):.1f} ({min(r):.1f} to {max(r):.1f})" for r in rates.values())
        rows.append([str(count), *cells])
    print_table(["hosts", *rates], rows, sys.stdout)
    if len(texts) > 1:
        sys.exit("the answers differ")


def theirs(program: Path, prompts: list[str], *flags: object) -> float:
    """Its own speculation, with SmolLM2's template."""
    tokens = seconds = 0.0
    for prompt in prompts:
        turns = f"system\n{SYSTEM}<|im_end|>\n", f"user\n{prompt}<|im_end|>\n", "assistant\n"
        text = "".join(f"<|im_start|>{turn}" for turn in turns)
        command = program, "-p", text, "-n", TOKENS, "-c", 1024, "-t", 2, "--temp", 0, *flags
        log = subprocess.run(list(map(str, command)), capture_output=True, text=True).stderr
        count, time = re.findall(r"decoded +(\d+) tokens in +([\d.]+) seconds", log)[0]
        tokens, seconds = tokens + int(count), seconds + float(time)
    return tokens / seconds


@app.command
def compare(binaries: Path, gguf: Path, draft_gguf: Path, model: Path, draft: Path) -> None:
    def plain() -> float:
        flags = "-m", gguf, "-t", 2, "-p", 0, "-n", 64, "-d", 128, "-r", 2, "-o", "json"
        return loads(output(binaries / "llama-bench", *flags))[0]["avg_ts"]

    files, before = (model.resolve(), draft.resolve()), plain()
    runs = {"1 host": loads(output(sys.executable, __file__, "ours", *files))}
    peer = (before + plain()) / 2
    with network(2, "1gbit"):
        runs["2 hosts"] = on_hosts(2, __file__, "ours", *files)
    guessers = {
        "lookup": ("llama-lookup",),
        "draft model": (
            "llama-speculative-simple",
            "-md",
            draft_gguf,
            "--spec-type",
            "draft-simple",
        ),
    }
    rows = {
        f"llama.cpp, {name}": [
            theirs(binaries / program, each, "-m", gguf, *flags) for each in PROMPTS.values()
        ]
        for name, (program, *flags) in guessers.items()
    } | {
        f"spmd on {where}, --draft {name}": [rates[f"{kind} {name}"] for kind in PROMPTS]
        for where, rates in runs.items()
        for name in ("none", "auto", "model")
    }
    print(f"llama.cpp's plain decode: {peer:.1f} tokens/s")
    cells = ([name, *(f"{r:.1f} ({r / peer:.2f}x)" for r in rates)] for name, rates in rows.items())
    print_table(["", *PROMPTS], cells, sys.stdout)


if __name__ == "__main__":
    app()

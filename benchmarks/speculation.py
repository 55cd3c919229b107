"""Prints decode speed with and without speculation, beside llama.cpp's, for each kind of prompt.

python benchmarks/speculation.py compare PEERS/bin model.gguf draft.gguf model.h5 draft.h5
"""

import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from json import dumps, loads
from pathlib import Path

import cyclopts
from commands import output
from network import network, on_hosts

import spmd
from spmd.cli.display import print_table

app = cyclopts.App()
PROMPTS = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text())
TOKENS = 96
SYSTEM = "You are a helpful assistant."


@app.command
def ours(model: Path, draft: Path, *, rounds: int = 2, json: bool = True) -> None:
    """Runs on every rank. The contestants take turns, prompt by prompt."""
    drafts = {"none": "none", "auto": "auto", "model": str(draft)}
    llms = {
        name: spmd.LLM(model, draft=how, context=1024, plan="tensor")
        for name, how in drafts.items()
    }
    totals = defaultdict(lambda: [0.0, 0.0])
    for turn in range(rounds):
        for kind, prompts in PROMPTS.items():
            for prompt in prompts:
                for name in list(llms)[:: (-1) ** turn]:
                    done = llms[name].generate(
                        prompt, system=SYSTEM, temperature=0, max_tokens=TOKENS
                    )
                    totals[kind, name][0] += (tokens := len(done.token_ids) - 1)
                    totals[kind, name][1] += tokens / done.decode_tok_s
    if llms["none"].rank == 0:
        print(dumps({" ".join(key): tokens / seconds for key, (tokens, seconds) in totals.items()}))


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

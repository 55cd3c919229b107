"""Prints what batching and the prefix cache give.

python benchmarks/batching.py rates ~/.cache/spmd-peers/bin model.Q4_0.gguf model.q4_0.h5
python benchmarks/batching.py second-turn model.h5
python benchmarks/batching.py memory small.h5
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cyclopts
from commands import output

import spmd

app = cyclopts.App()
WORDS = Path(__file__).with_name("prompts.toml").read_text().split()


@app.command
def rates(binaries: Path, gguf: Path, model: Path, *, rounds: int = 2) -> None:
    """Decoding 32 tokens in each sequence, 64 tokens in."""
    for count in (8, 16):
        flags = (
            "-m",
            gguf,
            "-t",
            2,
            "-npp",
            64,
            "-ntg",
            32,
            "-npl",
            count,
            "--output-format",
            "jsonl",
        )
        own = (
            "--model",
            model,
            "--depth",
            64,
            "--decode",
            32,
            "--prefill",
            1,
            "--repeats",
            1,
            "--json",
        )
        runs = [
            (
                json.loads(
                    output(binaries / "llama-batched-bench", *flags).strip().splitlines()[-1]
                )["speed_tg"],
                json.loads(
                    output(sys.executable, "-m", "spmd.bench", "model", *own, "--sequences", count)
                )["decode_tok_s"],
            )
            for _ in range(rounds)
        ]
        peer, ours = map(statistics.median, zip(*runs, strict=True))
        print(f"{count} sequences: llama.cpp {peer:.1f}, spmd {ours:.1f} ({ours / peer:.2f}x)")


@app.command
def second_turn(model: Path) -> None:
    llm, text = spmd.LLM(model), " ".join(random.Random(0).choices(WORDS, k=1300))
    messages = [{"role": "user", "content": f"What is this text about?\n\n{text}"}]
    for turn in ("first", "second"):
        started, pieces = time.perf_counter(), llm.stream(messages, temperature=0, max_tokens=30)
        first = next(pieces)
        seconds, answer = time.perf_counter() - started, first + "".join(pieces)
        tokens = len(llm.chat(messages, max_tokens=1).prompt_token_ids)
        print(f"{turn} turn: {tokens} tokens, first text after {seconds:.2f} s")
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Why?"}]


@app.command
def memory(model: Path) -> None:
    """The peak of a batch job."""
    rng = random.Random(0)
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            prompts = (" ".join(rng.choices(WORDS, k=rng.randint(3, 30))) for _ in range(count))
            Path(folder, "in").write_text("\n".join(json.dumps({"prompt": p}) for p in prompts))
            files = "--input", f"{folder}/in", "--output", f"{folder}/out", "--max-tokens", "8"
            command = sys.executable, "-m", "spmd.infer", "--model", model, *files
            _, status, usage = os.wait4(subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0)
        print(f"{count} requests: {usage.ru_maxrss / 1024:.1f} MiB, exit status {status}")


if __name__ == "__main__":
    app()

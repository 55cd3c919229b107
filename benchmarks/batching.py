"""Prints what the prefix cache gives, and a batch job's memory.

python benchmarks/batching.py second-turn model.h5
python benchmarks/batching.py memory small.h5
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cyclopts

import spmd

app = cyclopts.App()
WORDS = Path(__file__).with_name("prompts.toml").read_text().split()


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

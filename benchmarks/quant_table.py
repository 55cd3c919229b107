"""Prints size, repack time, speed and perplexity for each quant of a model, and for GGUF files.

python benchmarks/quant_table.py HuggingFaceTB/SmolLM2-1.7B-Instruct wiki.txt model.Q4_K_M.gguf
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import cyclopts
from commands import output

from spmd.cli.display import print_table

QUANTS = ("f16", "q8_0", "q6", "q5", "q4", "q4_0")


def row(label: str, text: Path, windows: int, *source: object) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        model, started = Path(folder, "model.h5"), time.perf_counter()
        output(sys.executable, "-m", "spmd.repack", *source, model)
        seconds, flags = time.perf_counter() - started, ("--model", model, "--json")
        speed = json.loads(output(sys.executable, "-m", "spmd.bench", "model", *flags))
        scoring = ("--text", text, "--windows", windows)
        score = json.loads(output(sys.executable, "-m", "spmd.perplexity", *flags, *scoring))
        rates = (f"{speed[key]:.1f}" for key in ("prefill_tok_s", "decode_tok_s"))
        size = f"{model.stat().st_size / 1e6:.0f}"
        scores = (f"{score[key]:.3f}" for key in ("perplexity", "second_half_perplexity"))
        return [label, size, f"{seconds:.0f}", *rates, *scores]


def tabulate(source: str, text: Path, *ggufs: Path, windows: int = 16) -> None:
    rows = [row(quant, text, windows, source, "--quant", quant) for quant in QUANTS]
    rows += [row(gguf.name, text, windows, gguf) for gguf in ggufs]
    header = ("", "MB", "repack s", "prefill tok/s", "decode tok/s", "perplexity", "second half")
    print_table(header, rows, sys.stdout)


if __name__ == "__main__":
    cyclopts.run(tabulate)

"""Prints spmd's speed beside llama.cpp's, from one run on this machine.

python benchmarks/beside_llama_cpp.py ~/.cache/spmd-peers/bin model.Q4_0.gguf model.q4_0.h5
"""

import json
import statistics
import sys
import time
from pathlib import Path

import cyclopts
from commands import output

from spmd.cli.display import print_table
from spmd.launch import mpirun

Rates = tuple[float, float]  # prefill and decode, in tokens per second


def llama_cpp(binaries: Path, gguf: Path, cores: int, sizes: tuple[int, int, int]) -> Rates:
    prefill, decode, depth = sizes
    flags = ("-t", cores, "-p", prefill, "-n", decode, "-d", depth, "-r", 1, "-o", "json")
    first, second = json.loads(output(binaries / "llama-bench", "-m", gguf, *flags))
    return first["avg_ts"], second["avg_ts"]


def spmd(model: Path, ranks: int, threads: int, sizes: tuple[int, int, int]) -> Rates:
    prefill, decode, depth = sizes
    command = mpirun.local_command(ranks, "-m", "spmd.bench", "model", "--json", "--repeats", "1")
    flags = ("--threads", threads, "--prefill", prefill, "--decode", decode, "--depth", depth)
    speed = json.loads(output(*command, "--model", model, *flags))
    return speed["prefill_tok_s"], speed["decode_tok_s"]


def seconds_to_answer(model: Path, ranks: int) -> float:
    """From typing the command until it has printed one token and exited."""
    command = mpirun.local_command(ranks, "-m", "spmd.infer", "--max-tokens", "1")
    started = time.perf_counter()
    output(*command, "--model", model, "--prompt", "Why is the sky blue?")
    return time.perf_counter() - started


def compare(
    binaries: Path,
    gguf: Path,
    model: Path,
    *,
    cores: int = 2,
    prefill: int = 512,
    decode: int = 64,
    depth: int = 0,
    rounds: int = 3,
) -> None:
    """The contestants take turns, so that a change in the machine's mood reaches all of them."""
    sizes, splits = (prefill, decode, depth), dict.fromkeys([(1, cores), (cores, 1)])
    runs = [
        [llama_cpp(binaries, gguf, cores, sizes), *(spmd(model, *split, sizes) for split in splits)]
        for _ in range(rounds)
    ]
    peer, *ours = (
        [statistics.median(rates) for rates in zip(*contestant, strict=True)]
        for contestant in zip(*runs, strict=True)
    )
    rows = [[f"llama.cpp, {cores} threads", f"{peer[0]:.1f}", f"{peer[1]:.1f}", ""]]
    for (ranks, threads), rates in zip(splits, ours, strict=True):
        cells = [f"{own:.1f} ({own / other:.2f}x)" for own, other in zip(rates, peer, strict=True)]
        start = statistics.median(seconds_to_answer(model, ranks) for _ in range(rounds))
        rows.append([f"spmd, {ranks} ranks x {threads} threads", *cells, f"{start:.2f}"])
    print_table(("", "prefill tok/s", "decode tok/s", "first token s"), rows, sys.stdout)


if __name__ == "__main__":
    cyclopts.run(compare)

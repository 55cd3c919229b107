"""Prints spmd's speed beside llama.cpp's RPC, on 2 hosts of 1 thread.

python benchmarks/beside_rpc.py ~/.cache/spmd-peers/bin model.Q4_0.gguf model.q4_0.h5
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import cyclopts
from commands import output
from network import TESTNET, network, on_hosts

from spmd.cli.display import print_table

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def rpc(binaries: Path, gguf: Path, mode: str, prefill: int, decode: int) -> tuple[float, float]:
    servers = ",".join(f"{address}:50052" for address in ADDRESSES)
    flags = ("-rpc", servers, "-ngl", 99, "-sm", mode, "-p", prefill, "-n", decode, "-t", 1)
    command = TESTNET, "exec", "host0", binaries / "llama-bench", "-m", gguf, "-r", 2, "-o", "json"
    first, second = json.loads(output(*command, *flags))
    return first["avg_ts"], second["avg_ts"]


def spmd(model: Path, plan: str, prefill: int, decode: int) -> tuple[float, float]:
    flags = ("--plan", plan, "--threads", 1, "--prefill", prefill, "--decode", decode)
    speed = on_hosts(2, "spmd.bench", "model", "--model", model, "--repeats", 2, *flags)
    return speed["prefill_tok_s"], speed["decode_tok_s"]


def compare(
    binaries: Path,
    gguf: Path,
    model: Path,
    *,
    rate: str = "1gbit",
    prefill: int = 128,
    decode: int = 32,
    rounds: int = 3,
) -> None:
    with network(2, rate):
        for n, address in enumerate(ADDRESSES):
            server = binaries / "ggml-rpc-server", "-H", address, "-t", "1"
            quiet = subprocess.DEVNULL
            subprocess.Popen([TESTNET, "exec", f"host{n}", *server], stdout=quiet, stderr=quiet)
        time.sleep(1)
        runs = [
            {
                f"llama.cpp RPC, {m}": rpc(binaries, gguf, m, prefill, decode)
                for m in ("tensor", "layer")
            }
            | {
                f"spmd, {p}": spmd(model.resolve(), p, prefill, decode)
                for p in ("tensor", "pipeline")
            }
            for _ in range(rounds)
        ]
    medians = {
        name: [statistics.median(run[name][n] for run in runs) for n in range(2)]
        for name in runs[0]
    }
    best = [max(rates[n] for name, rates in medians.items() if "RPC" in name) for n in range(2)]
    rows = [
        [name, *(f"{own:.1f} ({own / peer:.2f}x)" for own, peer in zip(rates, best, strict=True))]
        for name, rates in medians.items()
    ]
    print_table(("", "prefill tok/s", "decode tok/s"), rows, sys.stdout)


if __name__ == "__main__":
    cyclopts.run(compare)

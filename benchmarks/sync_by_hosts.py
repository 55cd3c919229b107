"""Prints what a decoded token costs in sync and in traffic, as hosts are added.

python benchmarks/sync_by_hosts.py model.h5 --rate 100mbit
"""

import sys
from pathlib import Path

import cyclopts
import numpy as np
from commands import output
from network import TESTNET, network, on_hosts

from spmd.cli.display import print_table


def bytes_on_links() -> np.ndarray:
    return np.array([line.split()[1:] for line in output(TESTNET, "bytes").splitlines()], int)


def measure(
    model: Path,
    *,
    hosts: tuple[int, ...] = (2, 4, 8),
    rate: str = "100mbit",
    delay_ms: float = 0,
    tokens: int = 16,
) -> None:
    """Bytes on the links are the difference between a long answer and a short one."""
    flags = ("--model", model.resolve(), "--plan", "tensor", "--context", 256, "--prompt", "hi")
    rows = []
    for count in hosts:
        with network(count, rate, delay_ms):
            marks = []
            for length in (1, 1, 1 + tokens):  # the first start tunes
                answer = on_hosts(
                    count, "spmd.infer", *flags, "--ignore-eos", "--max-tokens", length
                )
                marks.append(bytes_on_links())
        carried = np.diff(marks, n=2, axis=0).max() / tokens
        sync, compute, sent, received = (
            [rank[key] for rank in answer["ranks"]]
            for key in ("sync_ms", "compute_ms", "sent_bytes", "recv_bytes")
        )
        sizes = max(sent) / 1e3, max(received) / 1e3, carried / 1e3
        figures = answer["decode_tok_s"], np.mean(compute), np.mean(sync), *sizes
        rows.append([count, *(f"{figure:.1f}" for figure in figures)])
    header = "hosts", "tok/s", "compute ms", "sync ms", "sent kB", "received kB", "on the link kB"
    print_table(header, rows, sys.stdout)


if __name__ == "__main__":
    cyclopts.run(measure)

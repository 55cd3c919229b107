"""Prints speed against the number of hosts, emulated in slow motion, beside the planner's forecast.

python benchmarks/scaling.py qwen3-8b.h5 --hosts 1 4 8 --message-us 0 80
"""

import sys
from itertools import product
from pathlib import Path
from typing import Annotated

import cyclopts
from slow_motion import slow_motion

from spmd.cli.display import print_table

Several = cyclopts.Parameter(consume_multiple=True)


def measure(
    *models: Path,
    hosts: Annotated[tuple[int, ...], Several] = (1, 2, 3, 4, 6, 8),
    message_us: Annotated[tuple[int, ...], Several] = (0, 80),
    mbit: float = 1000,
    plan: str = "auto",
    prefill: int = 512,
    decode: int = 8,
    repeats: int = 3,
) -> None:
    """Speed-ups are over the first count of hosts. In brackets is the forecast's error."""
    sizes = "--prefill", prefill, "--decode", decode, "--repeats", repeats
    rows, firsts = [], {}
    for model, cost, count in product(models, message_us, hosts):
        flags = "--model", model.resolve(), "--plan", plan, "--device", "cpu", "--threads", 1
        with slow_motion(count, mbit, cost) as cluster:
            forecast = cluster.run("spmd.plan", *flags)
            speed = cluster.run("spmd.bench", "model", *flags, *sizes)
        first, cells = firsts.setdefault(model, speed), []
        for key in "decode_tok_s", "prefill_tok_s":
            error = forecast[key] / speed[key] - 1
            cells += f"{speed[key]:.1f} ({error:+.0%})", f"{speed[key] / first[key]:.2f}x"
        sync = sum(rank["sync_ms"] for rank in speed["ranks"]) / count
        rows.append([model.stem, cost, count, *cells, f"{sync:.1f}", forecast["plan"]])
        print(*rows[-1], file=sys.stderr)  # a whole table takes an hour
    header = "model", "µs a message", "hosts", "decode", "", "prefill", "", "sync ms", "plan"
    print_table(header, rows, sys.stdout)


if __name__ == "__main__":
    cyclopts.run(measure)

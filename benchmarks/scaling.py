"""Prints speed against the number of hosts, emulated in slow motion, beside the planner's forecast.

python benchmarks/scaling.py qwen3-8b.h5 --hosts 1 4 8 --message-us 0 80
"""

import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Annotated

import cyclopts
import numpy as np
from slow_motion import slow_motion

from spmd.cli.display import print_table

RATES = "decode_tok_s", "prefill_tok_s"
Several = cyclopts.Parameter(consume_multiple=True)


def measure(
    *models: Path,
    hosts: Annotated[tuple[int, ...], Several] = (1, 2, 3, 4, 6, 8),
    message_us: Annotated[tuple[int, ...], Several] = (0, 80),
    mbit: float = 1000,
    plan: str = "auto",
    prefill: int = 512,
    decode: int = 8,
    rounds: int = 3,
) -> None:
    """Counts of hosts take turns, since a machine's speed drifts, and figures are medians.

    Speed-ups are over the first count. In brackets is the forecast's error.
    """
    sizes, rows = ("--prefill", prefill, "--decode", decode, "--repeats", 1), []
    for model, cost in product(models, message_us):
        flags = "--model", model.resolve(), "--plan", plan, "--device", "cpu", "--threads", 1
        forecasts, runs = {}, defaultdict(list)
        for count in hosts * rounds:
            with slow_motion(count, mbit, cost) as cluster:
                if count not in forecasts:
                    forecasts[count] = cluster.run("spmd.plan", *flags)
                speed = cluster.run("spmd.bench", "model", *flags, *sizes)
            sync = mean(rank["sync_ms"] for rank in speed["ranks"])
            runs[count].append([*(speed[key] for key in RATES), sync])
            print(model.stem, cost, count, *runs[count][-1], file=sys.stderr)  # since it is slow
        firsts = np.median(runs[hosts[0]], axis=0)
        for count, forecast in forecasts.items():
            (*rates, sync), cells = np.median(runs[count], axis=0), []
            for key, rate, first in zip(RATES, rates, firsts, strict=False):
                cells += f"{rate:.1f} ({forecast[key] / rate - 1:+.0%})", f"{rate / first:.2f}x"
            rows.append([model.stem, cost, count, *cells, f"{sync:.1f}", forecast["plan"]])
    header = "model", "µs a message", "hosts", "decode", "", "prefill", "", "sync ms", "plan"
    print_table(header, rows, sys.stdout)


if __name__ == "__main__":
    cyclopts.run(measure)

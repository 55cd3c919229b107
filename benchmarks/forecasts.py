"""Prints the planner's forecasts beside what is then measured.

python benchmarks/forecasts.py speed a.h5 b.h5 c.h5
python benchmarks/forecasts.py memory a.h5 b.h5 c.h5
python benchmarks/forecasts.py slow-rank a.h5
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import cyclopts
from network import network, on_hosts

from spmd.cli.display import print_table

app = cyclopts.App()
NETWORKS = ((1, ""), (2, ""), (2, "1gbit"), (2, "100mbit"))
# It has priority, so it takes half of a core in turns that are too short to stall a sync.
HOG = """
import os, time
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
while True:
    until = time.perf_counter() + 90e-6
    while time.perf_counter() < until:
        pass
    time.sleep(100e-6)
"""


def rates(hosts: int, model: Path, *flags: object) -> tuple[float, float]:
    speed = on_hosts(hosts, "spmd.bench", "model", "--model", model.resolve(), *flags)
    return speed["prefill_tok_s"], speed["decode_tok_s"]


@app.command
def speed(*models: Path) -> None:
    """Each host has one core. The last column is for the plan that `auto` picks."""
    rows = []
    for hosts, rate in NETWORKS:
        with network(hosts, rate):
            for model in models:
                ask, found = (hosts, "spmd.plan", "--model", model.resolve()), {}
                for plan in ("tensor", "pipeline")[:hosts]:
                    forecast = on_hosts(*ask, "--plan", plan, "--remeasure")
                    found[forecast["plan"]] = real = rates(
                        hosts, model, "--plan", plan, "--repeats", 2
                    )
                    expected = forecast["prefill_tok_s"], forecast["decode_tok_s"]
                    cells = [
                        f"{r:.1f} ({e / r - 1:+.0%})" for e, r in zip(expected, real, strict=True)
                    ]
                    rows.append([model.stem, hosts, rate or "unshaped", plan, *cells, ""])
                if (auto := on_hosts(*ask)["plan"]) not in found:
                    found[auto] = rates(hosts, model, "--repeats", 1)
                rows[-1][-1] = f"{auto}: {found[auto][1] / max(r[1] for r in found.values()):.2f}"
    header = (
        "model",
        "hosts",
        "link",
        "plan",
        "prefill (forecast)",
        "decode (forecast)",
        "auto/best",
    )
    print_table(header, rows, sys.stdout)


@app.command
def memory(*models: Path, context: int = 1024) -> None:
    """With the context full."""
    rows = []
    with network(2):
        for model in models:
            for hosts, plan in ((1, "tensor"), (2, "tensor"), (2, "pipeline")):
                flags = "--model", model.resolve(), "--plan", plan, "--context", context
                prompt = "--raw", "--ignore-eos", "--prompt"
                trial = on_hosts(hosts, "spmd.infer", *flags, *prompt, " a" * 8, "--max-tokens", 1)
                words = (context - 16) * 8 // len(trial["prompt_token_ids"])
                real = on_hosts(hosts, "spmd.infer", *flags, *prompt, " a" * words)["ranks"]
                forecast = on_hosts(hosts, "spmd.plan", *flags)["ranks"]
                peaks = [rank["peak_rss_bytes"] for rank in real]
                cells = [
                    f"{peak / 1e6:.0f} ({rank['memory_bytes'] / peak - 1:+.1%})"
                    for rank, peak in zip(forecast, peaks, strict=True)
                ]
                rows.append([model.stem, hosts, plan, *cells])
    print_table(("model", "hosts", "plan", "rank 0 MB (forecast)", "rank 1"), rows, sys.stdout)


@app.command
def slow_rank(model: Path, *, rounds: int = 3) -> None:
    """Another program takes half of the second host's core."""
    core = str(sorted(os.sched_getaffinity(0))[1])
    with network(2), subprocess.Popen(["taskset", "-c", core, sys.executable, "-c", HOG]) as hog:
        try:
            forecast = on_hosts(2, "spmd.plan", "--model", model.resolve())["ranks"]
            ways = {"equal shares": ("--plan", "tensor"), "auto": ()}
            flags = "--prefill", 128, "--repeats", 1
            runs = [[rates(2, model, *flags, *way) for way in ways.values()] for _ in range(rounds)]
        finally:
            hog.kill()
    equal, auto = (
        [statistics.median(run[way][n] for run in runs) for n in (0, 1)] for way in (0, 1)
    )
    print("auto's weights, MB:", *(round(rank["weight_bytes"] / 1e6) for rank in forecast))
    for phase, before, after in zip(("prefill", "decode"), equal, auto, strict=True):
        print(f"{phase}: equal shares {before:.1f}, auto {after:.1f} ({after / before:.2f}x)")


if __name__ == "__main__":
    app()

"""Tables and status lines. They go to standard error, which leaves standard output to results."""

import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from spmd.executor.runner import Runner
from spmd.executor.worker import Cost


def say(line: str, end: str = "\n") -> None:
    print(line + end, end="", file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], file: TextIO) -> None:
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    # Under mpirun a pipe looks like a terminal, so colour is never safe.
    Console(file=file, color_system=None, width=200).print(table)


def print_ranks(runner: Runner) -> None:
    name, quant = runner.manifest.path.name, runner.manifest.header.describe_quant()
    copies = f"{len(runner.leaders)} copies, the first " * (len(runner.leaders) > 1)
    head = f", MTP head {runner.mtp.describe(runner.plan)}" if runner.mtp else ""
    say(f"{name}: {quant}, context {runner.context}, {copies}{runner.plan.describe()}{head}")
    rows = [
        (
            rank,
            info.host,
            info.device,
            info.threads,
            info.kernels,
            describe_layers(info.layers),
            round(info.mapped_bytes / 1e6),
        )
        for rank, info in enumerate(runner.ranks)
    ]
    print_table(("rank", "host", "device", "threads", "kernels", "layers", "MB"), rows, sys.stderr)


def describe_layers(layers: tuple[float, float]) -> str:
    return "{:g}-{:g}".format(*layers) if any(layers) else "idle"


def describe_cost(cost: Cost) -> str:
    return (
        f"compute {cost.compute_ms:7.2f} ms  sync {cost.sync_ms:7.2f} ms  "
        f"sent {cost.sent_bytes / 1e3:7.1f} kB  received {cost.recv_bytes / 1e3:7.1f} kB"
    )

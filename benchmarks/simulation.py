"""Prints a simulation of large clusters: the planner's forecast, with nothing run or measured.

python benchmarks/simulation.py tests/shapes/qwen3-8b tests/shapes/nemotron-51b
"""

import sys
from itertools import product
from pathlib import Path

import cyclopts
from msgspec.structs import replace

from spmd.cli.display import print_table
from spmd.config import Quant
from spmd.io.outline import outline
from spmd.parallel.config import ParallelConfig
from spmd.planner.search import Planner
from spmd.planner.workload import Workload
from spmd.topology.cluster_file import Machines, build_cluster

NETWORKS = {
    "1 Gb Ethernet": Machines(link="1gbit"),
    "10 Gb Ethernet": Machines(link="10gbit", latency_us=30, message_us=10),
    "100 Gb InfiniBand": Machines(link="100gbit", latency_us=2, message_us=0.5),
}


def simulate(*shapes: Path, ranks: tuple[int, ...] = (16, 64, 256), quant: Quant = "q4_0") -> None:
    """Each host has one rank, of the default speeds. Cells are decode / prefill in tokens/s."""
    rows = []
    for shape, (name, machines), count in product(shapes, NETWORKS.items(), ranks):
        header = outline(str(shape), quant, None, None)
        cluster, cells = build_cluster([replace(machines, count=count)]), []
        for plan in "tensor", "auto":
            forecast = Planner(header, cluster, ParallelConfig(plan=plan), Workload()).choose()[0]
            cells.append(f"{1 / forecast.decode_s:.1f} / {1 / forecast.prefill_s:.0f}")
        rows.append([shape.name, name, count, *cells, forecast.plan.describe()])
    print_table(("shape", "network", "ranks", "tensor", "auto", "auto's plan"), rows, sys.stdout)


if __name__ == "__main__":
    cyclopts.run(simulate)

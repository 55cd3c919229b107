"""Prints a simulation of expert dispatch beside the Allreduce. Nothing is run or measured.

python benchmarks/expert_dispatch.py tests/shapes/qwen3-30b-a3b

With dispatch, each rank holds all of a layer's attention weights and attends for its own sequences.
It sends a row to the ranks that own its experts, and gets their results back.
"""

import sys
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cyclopts
import numpy as np
from simulation import NETWORKS

from spmd.cli.display import print_table
from spmd.comm.algorithms import ALGORITHMS
from spmd.comm.network_model import Network
from spmd.comm.wire import LONG_BLOCK, Wire
from spmd.io.outline import outline
from spmd.models.tensors import round_up
from spmd.parallel.plan import Plan
from spmd.planner.cost_model import CostModel
from spmd.planner.op_costs import Work
from spmd.topology.cluster import Speeds
from spmd.topology.links import Link
from spmd.units import parse_link

WIRE, SPEEDS, DRAWS = Wire("q8", LONG_BLOCK), Speeds(), 16


class Layer(NamedTuple):
    attention: Work
    moe: Work
    hidden: int
    experts: int
    active: int

    def with_all_reduce(self, network: Network, rows: int) -> float:
        """Returns the seconds of a step."""
        used = 1 - (1 - self.active / self.experts) ** rows
        compute = _seconds(self.attention, 1, rows) + _seconds(self.moe, used, rows)
        if network.peers == 1:
            return compute
        algorithms, size = ALGORITHMS["auto"]["allreduce"], WIRE.size(rows * self.hidden)
        sync = network.fastest("allreduce", algorithms, WIRE, size).slowest.seconds
        return compute / network.peers + 2 * sync

    def with_dispatch(self, network: Network, rows: int) -> float:
        """The same. Experts are equally popular, which flatters it."""
        ranks, rng = network.peers, np.random.default_rng(0)
        is_chosen = rng.permuted(
            np.broadcast_to(np.arange(self.experts) < self.active, (DRAWS, rows, self.experts)),
            axis=-1,
        ).reshape(DRAWS, rows, ranks, -1)
        used = is_chosen.any(axis=1).sum(axis=-1) / self.experts
        experts = _seconds(self.moe, used, is_chosen.sum(axis=(1, 3)) / self.active).max(axis=1)
        own_rows = -(-rows // ranks)
        sent = is_chosen.any(axis=-1).mean() * own_rows  # rows to each rank, on average
        values = round_up(int(sent * self.hidden), LONG_BLOCK)
        sync = network.all_to_all(WIRE, values, values).seconds
        return _seconds(self.attention, 1, own_rows) + experts.mean() + 2 * sync


def _seconds(work: Work, read: float | np.ndarray, rows: float | np.ndarray) -> np.ndarray:
    """`read` is the fraction of its weights that the rows use."""
    reading = read * work.weight_bytes / SPEEDS.read_bytes_per_s
    return np.maximum(reading, rows * work.matmul_ops / SPEEDS.int8_ops_per_s)


def simulate(
    *shapes: Path, ranks: tuple[int, ...] = (8, 32), sequences: tuple[int, ...] = (1, 8, 32, 256)
) -> None:
    """Cells are tokens/s over all sequences, by the matmuls and syncs of the MoE layers.

    A pipeline has the best number of stages, and shares the sequences among them.
    """
    table = []
    for shape, (name, machines), count, rows in product(shapes, NETWORKS.items(), ranks, sequences):
        header = outline(str(shape), "q4_0", None, None)
        spec, plan = header.spec, Plan.equal_shares(header.spec, 1)
        priced = CostModel(header).stage(plan, plan.stages[0], is_heterogeneous=False)
        works = {index: Work(*each.work[0]) for index, _, each in priced}
        moe = spec.layers[0].ffn.layer
        layer = Layer(works[0], works[1], spec.hidden, moe.experts, moe.active)
        link = Link.rated(parse_link(machines.link), machines.latency_us, machines.message_us)
        pipelines = [
            layer.with_all_reduce(Network(count // stages, link), rows // stages)
            for stages in range(1, min(count, rows) + 1)
            if count % stages == 0
        ]
        times = pipelines[0], min(pipelines), layer.with_dispatch(Network(count, link), rows)
        rates = (f"{rows / seconds / len(spec.layers):.0f}" for seconds in times)
        table.append([shape.name, name, count, rows, *rates])
    columns = "shape", "network", "ranks", "sequences", "tensor", "best pipeline", "dispatch"
    print_table(columns, table, sys.stdout)


if __name__ == "__main__":
    cyclopts.run(simulate)

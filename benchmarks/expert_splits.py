"""Prints how long a step waits for a mixture's experts, split inside each and by whole experts.

python benchmarks/expert_splits.py model.h5

Ranks take turns on one core, so any number of them can be timed. Both splits send the same.
"""

import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import cyclopts
import numpy as np

from spmd.cli.display import print_table
from spmd.io.cache_folder import cache_folder
from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest
from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Segment
from spmd.kernels.cpu.executable import CpuExecutable
from spmd.kernels.runtime import isa
from spmd.kernels.runtime.compiler import Compiler
from spmd.parallel.builder import build_program
from spmd.parallel.plan import Plan
from spmd.parallel.shard import Shard
from spmd.planner.experts import prefers_whole


def layer_times(manifest: Manifest, shard: Shard, rows: int, steps: int) -> np.ndarray:
    """[step, layer] in milliseconds, with each layer's experts chosen at random."""
    program = build_program(shard)
    kept = [op for op in program.ops if isinstance(op, ops.Dispatch | ops.Combine)]
    kept = [
        replace(op, scores=replace(op.scores, name=op.gate)) if isinstance(op, ops.Dispatch) else op
        for op in kept
    ]
    dispatches = [op for op in kept if isinstance(op, ops.Dispatch)]
    compiler = Compiler(isa.available()[0], cache_folder("kernels"))
    weights = map_parts(manifest, shard.parts())
    bound = CpuExecutable(
        replace(program, ops=tuple(kept)), weights, Capacity(rows, 8, rows), compiler
    )
    rng, times = np.random.default_rng(0), []
    for _ in range(steps):
        for buffer in (each for op in dispatches for each in (op.x, op.scores)):
            bound.write(buffer, rng.standard_normal((rows, buffer.width), np.float32))
        bound.run([Segment([0] * rows, 0, range(8), rows)])
        pairs = pairwise([None, *bound.timeline.ops])
        layers = np.cumsum([isinstance(op, ops.Dispatch) and op != last for last, op in pairs])
        times.append(np.bincount(layers, np.diff(bound.timeline.clock) / 1e6))
    return np.array(times)


def compare(model: Path, *, ranks: tuple[int, ...] = (2, 8, 16, 32), prefill: int = 128) -> None:
    manifest, table = Manifest.read(model), []
    for count in ranks:
        cells = []
        for rows, steps in ((1, 20), (prefill, 3)):
            for whole_experts in (False, True):
                plan = Plan.equal_shares(manifest.spec, count, whole_experts)
                shards = (Shard(manifest.header, plan, rank) for rank in range(count))
                slowest = np.max([layer_times(manifest, each, rows, steps) for each in shards], 0)
                cells.append(f"{np.median(slowest.sum(1)):.2f}")
        choice = "whole" if prefers_whole(manifest.spec.layers[-1].ffn, (1,) * count) else "inside"
        table.append([count, *cells, choice])
    header = "ranks", "decode ms, inside", "whole", "prefill ms, inside", "whole", "auto"
    print_table(header, table, sys.stdout)


if __name__ == "__main__":
    cyclopts.run(compare)

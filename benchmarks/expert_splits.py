"""Prints how long a step waits for MoE layers, split inside each expert and by whole experts.

python benchmarks/expert_splits.py model.h5

Ranks run one after another on one core, so any number can be timed. Both splits send the same.
"""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import cyclopts
import numpy as np

from spmd.cli.display import print_table
from spmd.io.cache_folder import cache_folder
from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest
from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Segment, pages_for
from spmd.kernels.cpu.executable import CpuExecutable
from spmd.kernels.runtime import isa
from spmd.kernels.runtime.compiler import Compiler
from spmd.parallel.builder import build_program
from spmd.parallel.plan import Plan
from spmd.parallel.shard import Shard
from spmd.planner.experts import ExpertShape, prefers_whole


def layer_times(manifest: Manifest, shard: Shard, rows: int, steps: int) -> np.ndarray:
    """Returns [step, layer] in milliseconds, with each layer's experts chosen at random."""
    program, kept = build_program(shard), []
    for op in program.ops:
        if isinstance(op, ops.Route):  # each layer gets scores of its own
            kept.append(replace(op, scores=replace(op.scores, name=f"scores {len(kept)}")))
        elif isinstance(op, ops.ExpertGatedMatmul | ops.ExpertMatmul):
            kept.append(op)
    scores = [op.scores for op in kept if isinstance(op, ops.Route)]
    inputs = list(dict.fromkeys(op.x for op in kept if isinstance(op, ops.ExpertGatedMatmul)))
    compiler = Compiler(isa.available()[0], cache_folder("kernels"))
    weights, pages = map_parts(manifest, shard.parts()), pages_for(rows)
    capacity = Capacity(rows, (pages,), outputs=rows, context=rows)
    executable = CpuExecutable(replace(program, ops=tuple(kept)), weights, capacity, compiler)
    # The scores have a generator of their own, so that all ranks route alike.
    score_rng, input_rng, times = np.random.default_rng(0), np.random.default_rng(1), []
    with closing(executable):
        for _ in range(steps):
            for rng, buffers in ((score_rng, scores), (input_rng, inputs)):
                for buffer in buffers:
                    executable.write(buffer, rng.standard_normal((rows, buffer.width), np.float32))
            executable.run([Segment([0] * rows, 0, [range(pages)], rows)])
            timeline = executable.timeline
            layers = np.cumsum([isinstance(op, ops.Route) for op in timeline.ops]) - 1
            times.append(np.bincount(layers, np.diff(timeline.clock) / 1e6))
    return np.array(times)


def compare(model: Path, *, ranks: tuple[int, ...] = (2, 8, 16, 32), prefill: int = 128) -> None:
    manifest, table = Manifest.read(model), []
    whole_model = build_program(Shard.whole(manifest.header))
    op = next(op for op in whole_model.ops if isinstance(op, ops.ExpertGatedMatmul))
    shape = ExpertShape(op.experts.count, op.experts.active, op.out.width, op.interleave)
    for count in ranks:
        cells = []
        for rows, steps in ((1, 20), (prefill, 3)):
            for whole_experts in (False, True):
                plan = Plan.equal_shares(manifest.spec, count, whole_experts)
                shards = (Shard(manifest.header, plan, rank) for rank in range(count))
                slowest = np.max([layer_times(manifest, each, rows, steps) for each in shards], 0)
                cells.append(f"{np.median(slowest.sum(1)):.2f}")
        choice = "whole" if prefers_whole(shape, (1,) * count) else "inside"
        table.append([count, *cells, choice])
    header = "ranks", "decode ms, inside", "whole", "prefill ms, inside", "whole", "auto"
    print_table(header, table, sys.stdout)


if __name__ == "__main__":
    cyclopts.run(compare)

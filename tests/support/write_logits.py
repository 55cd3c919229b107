"""Run on every rank: prefills most of each case, decodes the rest, and saves all logits."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
from instruction_sets import FUSING

from spmd.cli.job import job, lead
from spmd.comm import communicator
from spmd.config import ModelSettings, RankSettings
from spmd.executor.sequence import CachedSequence
from spmd.executor.worker import Worker
from spmd.io.model_file import Manifest
from spmd.kernels import ops
from spmd.kernels.runtime import isa
from spmd.parallel.builder import _Builder
from spmd.parallel.config import ParallelConfig
from spmd.planner.workload import Workload
from spmd.sampling.logits_requests import AllLogits

REPLICATED, RUN = _Builder.replicated, Worker.run


def force_routing(masks):
    """Makes each MoE layer pick these experts, given as a bit mask for each position."""
    penalties = {}

    def scores(builder, x, role):
        out = REPLICATED(builder, x, role)
        layer = int(builder.weight(role).split(".")[1])
        penalties[layer] = builder.buffer(f"penalties {layer}", out.width)
        builder.emit(ops.Add(penalties[layer], out))
        return out

    def run(worker, step):
        ((tokens, start, *_),) = step.batch
        for layer, buffer in penalties.items():
            chosen = np.array(masks[layer][start : start + len(tokens)])[:, None]
            is_chosen = chosen >> np.arange(buffer.width) & 1
            worker.executable.write(buffer, np.float32(1e4 * (is_chosen - 1)))
        return RUN(worker, step)

    _Builder.replicated, Worker.run = scores, run


def save(tokens, path, runner):
    sequence = CachedSequence(runner)
    rows = sequence.extend(tokens[:-12], [AllLogits()] * len(tokens[:-12]))
    rows += [sequence.extend([token], [AllLogits()])[0] for token in tokens[-12:]]
    np.save(path, [np.frombuffer(row, np.float32) for row in rows])


# Halve steps, whether it pays or not.
communicator.PASS_BYTES_PER_S, communicator.MIN_HALVED_ROWS = -1, 8
folder = Path(sys.argv[1])
task = json.loads((folder / "task.json").read_text())
if task.get("is_shipped"):
    Manifest.open_if_here = lambda self: None
with job() as world:
    threads = None
    if task.get("is_heterogeneous"):  # neighbours differ in threads and in instruction set
        threads, own = 1 + (world.rank + world.size) % 3, FUSING[world.rank % len(FUSING)]
        isa.available = lambda: (own,)
    for n, (model, tokens) in enumerate(task["cases"]):
        if masks := task.get("routing", [None] * (n + 1))[n]:
            force_routing(masks)
        cluster = ParallelConfig(
            **{"plan": "pipeline" if "stages" in task["cluster"] else "tensor"} | task["cluster"]
        )
        rank = RankSettings(threads=threads, device=task.get("device", "cpu"))
        context = max(len(tokens), 256)
        fields = {"context": context, "cache_type": task.get("cache_type", "f16")}
        settings = ModelSettings(model=model, rank=rank, cluster=cluster, **fields)
        work = partial(save, tokens, folder / f"{n}.npy")
        lead(world, settings, work, Workload(scores_prompts=True))

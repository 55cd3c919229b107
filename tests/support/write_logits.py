"""Run on every rank: prefills most of each case, decodes the rest, and saves all logits."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
from instruction_sets import FUSING

from spmd.cli.job import job, lead
from spmd.comm import communicator as communicator
from spmd.config import ModelSettings, RankSettings
from spmd.executor.sequence import CachedSequence
from spmd.io.model_file import Manifest
from spmd.kernels.runtime import isa
from spmd.parallel.config import ParallelConfig
from spmd.planner.workload import Workload
from spmd.sampling.logits_requests import AllLogits


def save(tokens, path, runner):
    sequence = CachedSequence(runner)
    rows = sequence.extend(tokens[:-12], [AllLogits()] * len(tokens[:-12]))
    rows += [sequence.extend([token], [AllLogits()])[0] for token in tokens[-12:]]
    np.save(path, [np.frombuffer(row, np.float32) for row in rows])


communicator.PASS_BYTES_PER_S, communicator.MIN_HALVED_ROWS = (
    -1,
    8,
)  # halve steps, whether it pays or not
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
        cluster = ParallelConfig(
            **{"plan": "pipeline" if "stages" in task["cluster"] else "tensor"} | task["cluster"]
        )
        rank = RankSettings(threads=threads, device=task.get("device", "cpu"))
        settings = ModelSettings(model=model, context=256, rank=rank, cluster=cluster)
        work = partial(save, tokens, folder / f"{n}.npy")
        lead(world, settings, work, Workload(scores_prompts=True))

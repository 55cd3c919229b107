"""Runs `spmd.infer --input`. Every rank calls it."""

import json

from spmd.batch.job import BatchJob, Replica
from spmd.cli.batch_flags import BatchSettings
from spmd.cli.display import say
from spmd.cli.job import lead
from spmd.config import ModelSettings
from spmd.distributed.world import World
from spmd.errors import UserError
from spmd.executor.runner import Runner
from spmd.planner.workload import Workload
from spmd.protocol.generation import GenerationRequest


def run_batch(
    world: World,
    model: ModelSettings,
    flags: BatchSettings,
    defaults: GenerationRequest,
    as_json: bool,
) -> None:
    job = None
    with world.together():
        if world.is_root and flags.input and flags.output:
            job = BatchJob(flags.input, flags.output, flags.part, defaults, model.trace)
    requests = max(world.share(len(job) if job is not None else 0, int), 1)

    def work(runner: Runner) -> None:
        if job is None:
            Replica(runner, defaults).serve()
            return
        summary = job.run(runner)
        if as_json:
            print(json.dumps(summary), flush=True)
        resumed = f", {summary['resumed']} of them from before" * bool(summary["resumed"])
        rate = f"{summary['tokens'] / summary['seconds']:.1f} tokens/s"
        if summary["errors"]:
            raise UserError(
                f"{summary['errors']} of {len(job)} requests failed, and the others are answered; "
                f'see the lines of {flags.output} that have an "error"'
            )
        say(f"{flags.output} has all {len(job)} results{resumed}. {rate}.")

    workload = Workload(sequences=min(flags.batch, requests), requests=requests)
    lead(world, model, work, workload, flags.replica_count)

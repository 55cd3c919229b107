"""`spmd.infer --input`, on every rank."""

import json

from spmd.batch.job import BatchJob, Replica
from spmd.cli.batch_flags import BatchSettings
from spmd.cli.display import say
from spmd.cli.job import lead
from spmd.comm.world import World
from spmd.engine.runner import Runner
from spmd.engine.settings import ModelSettings
from spmd.generation.asks import Ask
from spmd.io.errors import UserError
from spmd.planning.demand import Demand


def answer_file(
    world: World, model: ModelSettings, flags: BatchSettings, defaults: Ask, as_json: bool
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
        earlier = f", {summary['resumed']} of them from before" * bool(summary["resumed"])
        rate = f"{summary['tokens'] / summary['seconds']:.1f} tokens/s"
        if summary["errors"]:
            raise UserError(
                f"{summary['errors']} of {len(job)} requests failed, and the others are answered; "
                f'see the lines of {flags.output} that have an "error"'
            )
        say(f"{flags.output} has all {len(job)} results{earlier}. {rate}.")

    demand = Demand(sequences=min(flags.batch, requests), requests=requests)
    lead(world, model, work, demand, flags.copies)

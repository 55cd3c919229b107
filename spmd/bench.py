"""`python -m spmd.bench`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from cyclopts.validators import Number

from spmd.cli.command import command, execute
from spmd.config import MAX_BATCH, ModelSettings

Positive = Annotated[int, Parameter(validator=Number(gte=1))]
app = command(
    "python -m spmd.bench",
    """Measure speed.

    ```
    mpirun -np 2 python -m spmd.bench model --model model.h5
    mpirun -np 8 --hostfile hosts python -m spmd.bench collectives
    ```
    """,
)
app.usage = "Usage: python -m spmd.bench COMMAND [OPTIONS]"


@app.command(name="model")
def bench_model(
    *,
    model: ModelSettings = ModelSettings(),
    prefill: Positive = 512,
    decode: Positive = 64,
    depth: Annotated[int, Parameter(validator=Number(gte=0))] = 0,
    sequences: Annotated[int, Parameter(validator=Number(gte=1, lte=MAX_BATCH))] = 1,
    repeats: Positive = 3,
    json: bool = False,
) -> None:
    """Time a model's prefill and decode, in tokens per second.

    ```
    python -m spmd.bench model --model model.h5 --depth 4096
    ```

    Parameters
    ----------
    prefill
        Tokens in the prompt.
    decode
        Tokens to decode for each sequence.
    depth
        Tokens already in the KV cache.
    sequences
        Sequences decoded at once.
    repeats
        Runs to take the median of.
    json
        Print one JSON object in place of text.
    """
    from json import dumps

    from spmd.cli.display import describe_cost
    from spmd.cli.job import job, lead
    from spmd.engine.benchmark import cache_needed, measure
    from spmd.engine.engine import Engine
    from spmd.executor.runner import Runner
    from spmd.planner.workload import Workload

    def work(runner: Runner) -> None:
        speed = measure(Engine(runner), prefill, decode, depth, repeats)
        if json:
            print(dumps(speed._asdict() | {"ranks": [cost._asdict() for cost in speed.ranks]}))
            return
        print(f"prefill {prefill:5} tokens  {speed.prefill_tok_s:8.1f} tokens/s")
        print(f"decode  {decode:5} tokens  {speed.decode_tok_s:8.1f} tokens/s")
        for rank, cost in enumerate(speed.ranks):
            print(f"rank {rank:3}  {describe_cost(cost)}  per decoded token")

    with job(model.rank.timeout) as world:
        tokens = model.cache_tokens or cache_needed(prefill, decode, depth, sequences)
        settings = replace(model, draft="none", cache_tokens=max(tokens, model.context or 0))
        lead(world, settings, work, Workload(sequences=sequences, requests=sequences))


@app.command(name="collectives")
def bench_collectives(
    *,
    op: tuple[Literal["allreduce", "allgather", "alltoall", "dispatch", "combine"], ...] = (),
    smallest: str = "4K",
    largest: str = "4M",
    wire: Literal["auto", "f32", "f16", "q8"] = "auto",
    repeats: Positive = 5,
    baseline: Path | None = None,
    json: bool = False,
) -> None:
    """Time the links between hosts and every collective algorithm, and redo the tuning.

    ```
    mpirun -np 8 --hostfile hosts python -m spmd.bench collectives --json > good.json
    mpirun -np 8 --hostfile hosts python -m spmd.bench collectives --baseline good.json
    ```

    Parameters
    ----------
    op
        The collective to time. May be repeated. Default: those that a model sends.
    smallest
        The smallest message, in bytes of f32, such as 4K. Sizes go up by a factor of four.
    largest
        The largest message, up to 256M.
    wire
        The format in which partial sums are sent. auto is q8 between hosts, and f32 within one.
    repeats
        Rounds to take the median of.
    baseline
        The --json output of an earlier run. What has become slower is flagged.
    json
        Print one JSON object in place of text.
    """
    from spmd.cli.collectives_report import print_report, read_baseline, sizes_between
    from spmd.cli.job import job
    from spmd.comm.benchmark import measure

    with job() as world:
        with world.together():
            sizes = sizes_between(smallest, largest)
            earlier = read_baseline(baseline, world.size) if baseline and world.is_root else None
        report = measure(world, op, sizes, wire, repeats)
        if world.is_root:
            print_report(report, earlier, json)


if __name__ == "__main__":
    execute(app)

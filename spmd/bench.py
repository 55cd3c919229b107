"""`python -m spmd.bench`"""

from typing import Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

from spmd.cli.command import command, execute
from spmd.engine.settings import ModelSettings

Positive = Annotated[int, Parameter(validator=Number(gte=1))]
app = command(
    "python -m spmd.bench",
    """Measure speed.

    ```
    mpirun -np 2 python -m spmd.bench model --model model.h5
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
        Tokens decoded one at a time.
    depth
        Tokens already in the cache.
    repeats
        Runs to take the median of.
    json
        Print one JSON object in place of text.
    """
    from json import dumps

    from spmd.cli.display import describe_cost
    from spmd.cli.job import job, lead
    from spmd.engine.runner import Runner
    from spmd.engine.speed import measure

    def work(runner: Runner) -> None:
        speed = measure(runner, prefill, decode, depth, repeats)
        if json:
            print(dumps(speed._asdict() | {"ranks": [cost._asdict() for cost in speed.ranks]}))
            return
        print(f"prefill {prefill:5} tokens  {speed.prefill_tok_s:8.1f} tokens/s")
        print(f"decode  {decode:5} tokens  {speed.decode_tok_s:8.1f} tokens/s")
        for rank, cost in enumerate(speed.ranks):
            print(f"rank {rank:3}  {describe_cost(cost)}  per decoded token")

    with job() as world:
        lead(world, model, work)


if __name__ == "__main__":
    execute(app)

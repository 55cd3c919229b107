"""`python -m spmd.doctor`"""

import sys
from pathlib import Path

from spmd.cli.command import command, execute
from spmd.engine.settings import RankSettings

app = command("python -m spmd.doctor")


@app.default
def doctor(
    *, model: Path | None = None, rank: RankSettings = RankSettings(), json: bool = False
) -> None:
    """Check a cluster, and say what to fix. Start it as you would start a model.

    ```
    mpirun -np 8 --hostfile hosts python -m spmd.doctor --model model.h5
    ```

    Parameters
    ----------
    model
        A .h5 file that every host should have. Each copy is read whole.
    json
        Print one JSON object in place of text.
    """
    from json import dumps

    from spmd.cli.job import job
    from spmd.engine.examination import examine

    with job() as world:
        findings = examine(world, rank, model)
        if world.is_root and json:
            print(dumps({"findings": [each._asdict() for each in findings]}), flush=True)
        elif world.is_root:
            for each in findings:
                print(f"{each.level:8}{each.check:10}{each}", flush=True)
        world.collect(None)
    if world.is_root and any(each.level == "error" for each in findings):
        sys.exit(1)


if __name__ == "__main__":
    execute(app)

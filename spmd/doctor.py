"""`python -m spmd.doctor`"""

from pathlib import Path
from typing import Literal

from spmd.cli.command import command, execute
from spmd.config import RankSettings

app = command("python -m spmd.doctor")


@app.default
def doctor(
    *,
    model: Path | None = None,
    rank: RankSettings = RankSettings(),
    list_cache: bool = False,
    clear_cache: Literal["shards", "models", "all"] | None = None,
    json: bool = False,
) -> None:
    """Check a cluster, and say what to fix. Start it as you would start a model.

    ```
    mpirun -np 8 --hostfile hosts python -m spmd.doctor --model model.h5
    spmd-launch --hostfile hosts doctor --clear-cache shards
    ```

    Parameters
    ----------
    model
        A .h5 file to check. Each host's copy is read whole.
    list_cache
        List what each host has in $SPMD_CACHE, in place of the checks.
    clear_cache
        Delete each host's cached shards, its repacked models or everything, and list the rest.
    json
        Print one JSON object in place of text.
    """
    from json import dumps

    from spmd.cli.cache_report import report_cache
    from spmd.cli.job import job
    from spmd.diagnosis.checks import examine
    from spmd.errors import UserError

    with job(rank.timeout) as world:
        if list_cache or clear_cache:
            report_cache(world, clear_cache, json)
            return
        findings = examine(world, rank, model)
        with world.together():
            if world.is_root and json:
                print(dumps({"findings": [each._asdict() for each in findings]}), flush=True)
            elif world.is_root:
                for each in findings:
                    print(f"{each.level:8}{each.check:10}{each}", flush=True)
            if errors := sorted({each.check for each in findings if each.level == "error"}):
                raise UserError(f"these checks failed: {', '.join(errors)}")


if __name__ == "__main__":
    execute(app)

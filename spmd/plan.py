"""`python -m spmd.plan`"""

from pathlib import Path

from spmd.cli.command import command, execute
from spmd.cli.described_cluster import DescribedCluster
from spmd.config import ModelSettings

app = command("python -m spmd.plan")


@app.default
def plan(
    *,
    model: ModelSettings = ModelSettings(),
    described: DescribedCluster = DescribedCluster(),
    remeasure: bool = False,
    tensors: bool = False,
    chart: Path | None = None,
    save: Path | None = None,
    json: bool = False,
) -> None:
    """Forecast what each rank would hold and how fast it would run, before anything loads.

    A model's config.json is enough. It plans for the job's own ranks, or for those described.

    ```
    mpirun -np 8 --hostfile hosts python -m spmd.plan --model model.h5 --save plan.json
    python -m spmd.plan --model Qwen/Qwen3-8B --ranks 8 --link 1gbit --memory 8G
    ```

    Parameters
    ----------
    remeasure
        Measure the ranks and links again, and ignore the cached measurements.
    tensors
        Also list the shape of each rank's part of each tensor.
    chart
        Plot tokens/s against the number of ranks, as a .png, .svg or .pdf file.
    save
        Write the plan, for --plan FILE.
    json
        Print one JSON object in place of text.
    """
    from spmd.cli.job import job
    from spmd.cli.plan_report import PlanReport
    from spmd.errors import UserError
    from spmd.executor.model_files import draft_quant
    from spmd.executor.survey import discover, settle_devices
    from spmd.io.header import Header
    from spmd.io.outline import outline
    from spmd.planner.search import Planner
    from spmd.planner.workload import Workload

    with job(model.rank.timeout) as world:
        with world.together():
            cluster, header, draft = described.cluster_or_none(), None, None
            if world.is_root:
                options = model.quant, model.tokenizer, model.rope_theta, model.lora
                header = outline(model.model, *options, bool(model.calibrate or model.imatrix))
                if model.has_draft_model:
                    draft = outline(model.draft, draft_quant(model.draft), None, None)
            workload = Workload(draft=draft, **model.workload_fields)
        header = world.share(header, Header)
        if not cluster:
            topology = discover(world, model.rank, model.cluster.exact)
            settle_devices(world, topology, header, model.cluster, workload)
            topology.measure(header, afresh=remeasure)
            cluster = topology.cluster
        with world.together():
            if world.is_root:
                planner = Planner(header, cluster, model.cluster, workload)
                report = PlanReport(planner, planner.choose())
                report.show(json, tensors)
                if chart:
                    report.draw(chart)
                if not report.choice.fits:
                    raise UserError(report.refusal)
                if save:
                    report.save(save)


if __name__ == "__main__":
    execute(app)

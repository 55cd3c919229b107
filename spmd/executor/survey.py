"""Discovers the topology and settles devices before planning. All ranks call these together."""

import logging

from spmd.config import RankSettings
from spmd.diagnosis.findings import cheap_findings
from spmd.distributed.world import World
from spmd.errors import UserError
from spmd.io.header import Header
from spmd.parallel.config import ParallelConfig
from spmd.planner import advice
from spmd.planner.cost_model import CostModel
from spmd.planner.search import Planner
from spmd.planner.workload import Workload
from spmd.topology.cluster import Cluster
from spmd.topology.discovery import Topology

log = logging.getLogger(__name__)


def discover(world: World, settings: RankSettings, exact: bool, traces: bool = False) -> Topology:
    """Returns the topology, after the doctor's cheap checks, which may warn or raise."""
    topology = Topology(world, settings, exact, traces)
    with world.together():
        for finding in cheap_findings(topology.rank_infos, topology.cluster):
            if finding.level == "error":
                raise UserError(str(finding))
            if finding.level == "warning" and world.is_root:
                log.warning("Warning: %s.", finding)
    return topology


def refuse_too_large(
    cluster: Cluster, parallel: ParallelConfig, workload: Workload, header: Header
) -> None:
    """Spares a download of weights that exceed all memory together, whichever devices are used."""
    cost_model = CostModel(header)
    loads = cost_model.loads(0)
    if loads.held.sum() - loads.tied_embedding_bytes > sum(pool.memory for pool in cluster.pools):
        planner = Planner(cost_model, cluster, parallel, workload)
        choice = planner.choose()
        raise UserError(advice.refusal(choice, advice.remedies(planner, choice)))


def settle_devices(
    world: World, topology: Topology, header: Header, parallel: ParallelConfig, workload: Workload
) -> None:
    """Gives up the GPUs that `auto` took if the model does not fit them, and says what it chose."""
    if world.any(topology.has_optional_gpu):
        fits = True
        with world.together():
            if world.is_root:
                fits = Planner(header, topology.cluster, parallel, workload).choose().fits
        if not world.share(fits, bool):
            topology.give_up_optional_gpus(f"the model does not fit {topology.device.backend.name}")
    for rank, remark in enumerate(world.collect(topology.device.remark, str)):
        if remark and world.is_root:
            log.info("Rank %d on %s %s.", rank, topology.rank_infos[rank].host, remark)

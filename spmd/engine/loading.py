"""From settings to a loaded model. All ranks call these together."""

import logging
from typing import NamedTuple

from spmd.comm.group import Group
from spmd.comm.link import Link, Sync
from spmd.comm.mailbox import Mailbox
from spmd.comm.world import World
from spmd.engine.census import Census
from spmd.engine.facts import Facts
from spmd.engine.models import share_manifests
from spmd.engine.readout import Readout
from spmd.engine.settings import ModelSettings
from spmd.engine.trace import Recorder, check_trace_path
from spmd.engine.worker import Worker
from spmd.io.errors import UserError
from spmd.io.mapping import map_parts
from spmd.io.model_file import Header, Manifest
from spmd.io.spec import Mixture, ModelSpec
from spmd.kernels.backend import Capacity, Executable, pages_for
from spmd.kernels.cpu.compiler import Compiler
from spmd.kernels.cpu.executable import CpuExecutable
from spmd.planning.cluster import Cluster
from spmd.planning.demand import Demand
from spmd.planning.forward import forward
from spmd.planning.plan import STEP_ROWS, Plan
from spmd.planning.replicas import Decision, decide
from spmd.planning.search import Planner
from spmd.planning.shard import Shard
from spmd.planning.wishes import ClusterSettings

log = logging.getLogger(__name__)


class RankInfo(NamedTuple):
    host: str
    device: str
    kernels: str
    threads: int
    mapped_bytes: int = 0
    layers: tuple[float, float] = (0, 0)  # from one up to the other; an idle rank has none
    paths: tuple[str, ...] = ()  # what tuning chose


class Loaded(NamedTuple):
    manifest: Manifest
    decision: Decision
    ranks: list[RankInfo]
    worker: Worker
    draft: tuple[Executable, int] | None  # on a leader: the draft model, and its vocabulary


def load(
    world: World, settings: ModelSettings, demand: Demand, replicas: int | None, mailbox: Mailbox
) -> Loaded:
    wishes = settings.cluster
    with world.together():
        if world.is_root:
            wishes.check(world.size)
            if settings.trace:
                check_trace_path(settings.trace)
    census = Census(world, settings.rank)
    census.heed_findings()
    manifest, draft = share_manifests(world, settings)
    header, compiler, threads = manifest.header, census.compiler, census.threads
    if world.size > 1 and wishes.named_plan == "auto":
        census.measure(header)
    decision = None
    with world.together():
        if world.is_root:
            demand = demand.under(
                settings.context, settings.cache_tokens, draft.header if draft else None
            )
            decision = decide(Planner(header, census.cluster, wishes, demand), replicas)
            for plan in decision.plans:
                _check_rounding(header.spec, plan, census.everyone)
            for remark in decision.remarks:
                log.info(remark)
    decision = world.share(decision)

    plan = decision.plans[decision.copy_of(world.rank)]
    shard = Shard(header.spec, plan, world.rank) if world.rank in plan.ranks else None
    capacity = Capacity(STEP_ROWS, pages_for(decision.cache_tokens))
    worker = Worker(mailbox, Recorder(world, settings.trace) if settings.trace else None)
    info = RankInfo(world.host, "cpu", compiler.isa.name, threads)
    link = _join_stage(world, shard, header, census.cluster, wishes, compiler)
    executable = guesser = None

    def bind(model: Manifest, own: Shard, link: Link | None = None) -> CpuExecutable:
        if not world.is_root:
            model.check_local_copy()
        program, weights = forward(own, model.header.formats), map_parts(model, own.parts())
        return CpuExecutable(program, weights, capacity, compiler, threads, link, executable)

    with world.together():
        if shard:
            executable = bind(manifest, shard, link)
        if draft and world.rank in decision.leaders:
            vocabulary = min(draft.spec.vocabulary, header.spec.vocabulary)
            guesser = bind(draft, Shard.whole(draft.spec)), vocabulary
    if shard and link and executable:
        link.tune()
        worker.take_on(executable, link, Readout(mailbox, shard) if shard.has_logits else None)
        paths = tuple(link.describe())
        info = info._replace(mapped_bytes=link.weight_bytes, layers=shard.layers, paths=paths)
    return Loaded(manifest, decision, world.collect(info), worker, guesser)


def _join_stage(
    world: World,
    shard: Shard | None,
    header: Header,
    cluster: Cluster,
    wishes: ClusterSettings,
    compiler: Compiler,
) -> Link | None:
    everyone = world.fatal_copy()
    if not shard:
        world.fatal_copy(world.rank)
        return None
    stage = world.fatal_copy(shard.stage.ranks[0], shard.member)
    hosts = len({cluster.ranks[rank].host for rank in shard.stage.ranks})
    group = Group(stage, world.rank, wishes.is_flat(hosts))
    wire = wishes.wire_for(header.is_quantised, shard.plan.exact)
    sync = Sync(wire, wishes.collectives, may_overlap=len(shard.plan.stages) == 1)
    weight_bytes = sum(part.size(header) for part in shard.parts())
    return Link(everyone, group, sync, forward(shard, header.formats), weight_bytes, compiler)


def _check_rounding(spec: ModelSpec, plan: Plan, everyone: list[Facts]) -> None:
    """The ranks of a stage each pick the experts by themselves, so they must round alike."""

    def check(ranks: list[int], problem: str) -> None:
        if len({everyone[rank].fuses for rank in ranks}) > 1:
            raise UserError(
                f"ranks with and without fused multiply-add {problem}; "
                "leave out the processors without AVX2, or give --kernels portable"
            )

    if plan.exact:
        check(plan.ranks, "cannot give the same bits for --exact")
    for stage in plan.stages:
        if any(isinstance(spec.half(block), Mixture) for block in stage.blocks):
            check(list(stage.ranks), "could pick different experts")

"""From settings to a loaded model. All ranks call these together."""

import logging
from typing import NamedTuple

from spmd.comm.group import Group
from spmd.comm.link import Link, Sync
from spmd.comm.mailbox import Mailbox
from spmd.comm.world import World
from spmd.engine.census import Census
from spmd.engine.devices import Seat
from spmd.engine.models import open_models
from spmd.engine.readout import Readout
from spmd.engine.settings import ModelSettings
from spmd.engine.shipping import obtain
from spmd.engine.trace import Recorder, check_trace_path
from spmd.engine.worker import Worker
from spmd.io.errors import UserError
from spmd.io.mapping import PartsInPassing, map_parts
from spmd.io.model_file import Header, Manifest, ModelFile
from spmd.io.shard_file import ranges_of
from spmd.kernels.backend import Capacity, Executable, Weights, pages_for
from spmd.planning.cluster import Cluster
from spmd.planning.demand import Demand
from spmd.planning.forward import forward
from spmd.planning.plan import STEP_ROWS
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
    manifest: Manifest  # an open ModelFile, unless this rank lacks the model and needs none of it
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
    census = Census(world, settings.rank, wishes.exact, traces=bool(settings.trace))
    census.heed_findings()
    found, found_draft = open_models(world, settings)
    header = found.manifest.header
    is_frugal = world.any(not found.local)  # hosts that are sent their shards are sent little else
    draft_header = found_draft.manifest.header if found_draft else None
    demand = demand._replace(draft=draft_header, **settings.demands)
    census.settle_devices(header, wishes, demand)
    if world.size > 1 and wishes.named_plan == "auto":
        census.measure(header, is_frugal=is_frugal)
    decision = _decide(world, header, census.cluster, wishes, demand, replicas)

    plan, shard, seat = decision.plans[decision.copy_of(world.rank)], None, census.seat
    for stage in plan.stages:
        if world.rank in stage.ranks:
            is_motley = census.cluster.is_motley(stage.ranks)
            shard = Shard(header.spec, plan, world.rank, is_motley, demand.rounds_cache)
    capacity = Capacity(STEP_ROWS, pages_for(decision.cache_tokens), demand.outputs)
    threads = census.everyone[world.rank].threads
    info = RankInfo(world.host, seat.backend.name, seat.backend.kernels, threads)
    leads = world.rank in decision.leaders
    wanted = ranges_of(found.layout, shard.parts() if shard else [], leads and not found.local)
    model, draft = obtain(world, *found, wanted), None
    if found_draft:
        whole = Shard.whole(found_draft.manifest.spec)
        wanted = ranges_of(found_draft.layout, whole.parts() if leads else [], False)
        draft = obtain(world, *found_draft, wanted)
    files = [each.file for each in (model, draft if leads else None) if each]
    recorder = Recorder(world, settings.trace) if settings.trace else None
    worker = Worker(world, mailbox, recorder, files)
    link = _join_stage(world, shard, header, census, wishes)
    executable = guesser = None

    with world.together():
        if plan.exact and len(plan.ranks) > 1 and seat.info and not seat.info.divides_exactly:
            raise UserError(f"{seat.info.name} divides too roughly for --exact; give --device cpu")
        if model and shard and link:
            executable = seat.backend.bind(
                link.program, _weights(model, shard, seat), capacity, link
            )
        if draft and leads:
            program, weights = forward(whole, draft.header.formats), _weights(draft, whole, seat)
            vocabulary = min(draft.spec.vocabulary, header.spec.vocabulary)
            guesser = seat.backend.bind(program, weights, capacity, None, executable), vocabulary
        for file in files:
            file.check()
    if shard and link and executable:
        link.tune(is_frugal)
        worker.take_on(executable, link, Readout(mailbox, shard) if shard.has_logits else None)
        paths = tuple(link.describe())
        info = info._replace(mapped_bytes=link.weight_bytes, layers=shard.layers, paths=paths)
    return Loaded(model or found.manifest, decision, world.collect(info, RankInfo), worker, guesser)


def _decide(
    world: World,
    header: Header,
    cluster: Cluster,
    wishes: ClusterSettings,
    demand: Demand,
    replicas: int | None,
) -> Decision:
    decision = None
    with world.together():
        if world.is_root:
            decision = decide(Planner(header, cluster, wishes, demand), replicas)
            working = [cluster.ranks[n] for plan in decision.plans for n in plan.ranks]
            kinds = list(dict.fromkeys(rank.arithmetic for rank in working))
            if decision.plans[0].exact and len(kinds) > 1:
                raise UserError(
                    f"{kinds[0]} and {kinds[1]} cannot give the same bits for --exact; "
                    "leave one out, or give --device cpu --kernels portable"
                )
            for remark in decision.remarks:
                log.info(remark)
    return world.share(decision, Decision)


def _weights(model: ModelFile, shard: Shard, seat: Seat) -> Weights:
    if seat.gpu:
        return PartsInPassing(model, shard.parts(), evicts=seat.gpu.is_unified)
    return map_parts(model, shard.parts())


def _join_stage(
    world: World, shard: Shard | None, header: Header, census: Census, wishes: ClusterSettings
) -> Link | None:
    everyone = world.fatal_copy()
    if not shard:
        world.fatal_copy(world.rank)
        return None
    stage = world.fatal_copy(shard.stage.ranks[0], shard.member)
    ranks = [census.cluster.ranks[rank] for rank in shard.stage.ranks]
    group = Group(stage, world.rank, wishes.is_flat(len({rank.host for rank in ranks})))
    wire = wishes.wire_for(header.is_quantised, shard.plan.exact)
    may_overlap = len(shard.plan.stages) == 1 and not any(rank.gpu for rank in ranks)
    sync, program = Sync(wire, wishes.collectives, may_overlap), forward(shard, header.formats)
    weight_bytes = sum(part.size(header) for part in shard.parts())
    return Link(everyone, group, sync, program, weight_bytes, census.compiler)

"""From settings to a loaded model. All ranks call these together."""

import logging
from functools import partial
from typing import NamedTuple

from spmd.comm.communicator import CollectiveConfig, MpiCommunicator
from spmd.comm.group import Group
from spmd.config import ModelSettings
from spmd.distributed.mailbox import Mailbox
from spmd.distributed.world import JobError, World
from spmd.errors import UserError
from spmd.executor.model_files import open_models
from spmd.executor.mtp_loading import MtpBinder
from spmd.executor.shipping import obtain
from spmd.executor.survey import discover, refuse_too_large, settle_devices
from spmd.executor.trace import Recorder, check_trace_path
from spmd.executor.worker import Worker
from spmd.io.header import Header
from spmd.io.mapping import LazyWeights, map_parts
from spmd.io.model_file import Manifest, ModelFile
from spmd.io.parts import Part
from spmd.io.shard_file import ranges_of
from spmd.kernels.backend import Capacity, Executable, Weights
from spmd.kernels.errors import BackendError
from spmd.models.tensors import round_up
from spmd.parallel.builder import build_program
from spmd.parallel.config import ParallelConfig
from spmd.parallel.mtp import MtpParts
from spmd.parallel.plan import STEP_ROWS
from spmd.parallel.shard import Shard
from spmd.planner.cache_size import PoolSize, StatePoolSize, pool_pages
from spmd.planner.replicas import Decision, decide
from spmd.planner.search import Planner
from spmd.planner.workload import Workload
from spmd.sampling.distributed_sampler import DistributedSampler
from spmd.topology.cluster import Cluster
from spmd.topology.devices import DeviceAssignment
from spmd.topology.discovery import Topology

log = logging.getLogger(__name__)


class RankSummary(NamedTuple):
    host: str
    device: str
    kernels: str
    threads: int
    mapped_bytes: int = 0
    layers: tuple[float, float] = (0, 0)  # start and stop; x.5 is after a layer's attention
    paths: tuple[str, ...] = ()  # the collective algorithms that tuning chose


class LoadedDraft(NamedTuple):
    executable: Executable
    vocabulary: int  # the ids that both models have
    pools: list[PoolSize]
    states: StatePoolSize | None


class Loaded(NamedTuple):
    manifest: Manifest  # an open ModelFile, unless this rank lacks the model and needs none of it
    decision: Decision
    ranks: list[RankSummary]
    worker: Worker
    pools: list[PoolSize]  # of each cache group
    states: StatePoolSize | None  # if the model has recurrent layers
    draft: LoadedDraft | None  # only on a leader


def load(
    world: World,
    settings: ModelSettings,
    workload: Workload,
    replicas: int | None,
    mailbox: Mailbox,
) -> Loaded:
    parallel = settings.cluster
    with world.together():
        if world.is_root:
            parallel.check(world.size)
            if settings.trace:
                check_trace_path(settings.trace)
    topology = discover(world, settings.rank, parallel.exact, traces=bool(settings.trace))
    attempt = partial(_load, world, topology, settings, workload, replicas, mailbox)
    try:
        return attempt()
    except JobError as error:  # a GPU may turn out to be full, or its driver wrong
        if not world.any(topology.has_optional_gpu and isinstance(error.__cause__, BackendError)):
            raise
        topology.give_up_optional_gpus(str(error))
    return attempt()


def _load(
    world: World,
    topology: Topology,
    settings: ModelSettings,
    workload: Workload,
    replicas: int | None,
    mailbox: Mailbox,
) -> Loaded:
    parallel = settings.cluster
    found, found_draft = open_models(
        world, settings, partial(refuse_too_large, topology.cluster, parallel, workload)
    )
    header = found.manifest.header
    draft_header = found_draft.manifest.header if found_draft else None
    workload = workload._replace(draft=draft_header, **settings.workload_fields)
    settle_devices(world, topology, header, parallel, workload)
    if world.size > 1 and parallel.named_plan == "auto":
        topology.measure(header)
    decision = _decide(world, header, topology.cluster, parallel, workload, replicas)

    replica, shard, device = decision.replica_of(world.rank), None, topology.device
    plan, mtp = decision.plans[replica], decision.mtp_plans[replica]
    for stage in plan.stages:
        if world.rank in stage.ranks:
            is_heterogeneous = topology.cluster.is_heterogeneous(stage.ranks)
            options = is_heterogeneous, workload.quantizes_cache, bool(mtp)
            shard = Shard(header, plan, world.rank, *options)
    parts = shard.parts() if shard else []
    mtp_parts = mtp.parts(shard) if mtp and shard else MtpParts([], [], [])
    pools, states, capacity = _size_cache(
        header, decision, workload, header.spec.context, plan.decode_context_parallel_size
    )
    threads = topology.rank_infos[world.rank].threads
    info = RankSummary(world.host, device.backend.name, device.backend.kernels, threads)
    is_leader = world.rank in decision.leaders
    wanted = ranges_of(found.layout, parts + mtp_parts.added, is_leader and not found.local)
    model, draft = obtain(world, *found, wanted), None
    if found_draft:
        whole = Shard.whole(found_draft.manifest.header)
        draft_parts = whole.parts() if is_leader else []
        wanted = ranges_of(found_draft.layout, draft_parts, False)
        draft = obtain(world, *found_draft, wanted)
    files = [each.file for each in (model, draft if is_leader else None) if each]
    recorder = Recorder(world, settings.trace) if settings.trace else None
    worker = Worker(world, mailbox, recorder, files)
    communicator = _join_stage(world, shard, parts, topology, parallel)
    executable = loaded_draft = head = None

    with world.together():
        if plan.exact and len(plan.ranks) > 1 and device.info and not device.info.divides_exactly:
            raise UserError(
                f"{device.info.name} divides too roughly for --exact; give --device cpu"
            )
        if model and shard and communicator:
            weights = _weights(model, parts + mtp_parts.joined, device)
            executable = device.backend.bind(communicator.program, weights, capacity, communicator)
            if mtp:
                limits = capacity._replace(sequences=decision.sequences)
                binder = MtpBinder(device.backend, partial(_weights, model, device=device), limits)
                head = binder.bind(mtp, shard, executable, weights, communicator, mailbox)
        if draft and is_leader:
            program, weights = build_program(whole), _weights(draft, draft_parts, device)
            draft_pools, draft_states, draft_capacity = _size_cache(
                draft.header, decision, workload, header.spec.context
            )
            bound = device.backend.bind(program, weights, draft_capacity, beside=executable)
            vocabulary = min(draft.spec.vocabulary, header.spec.vocabulary)
            loaded_draft = LoadedDraft(bound, vocabulary, draft_pools, draft_states)
        for file in files:
            file.check()
    if shard and communicator and executable:
        communicator.tune(topology)
        if head and head.communicator:
            head.communicator.tune(topology, communicator)
        sampler = DistributedSampler(mailbox, shard) if shard.has_logits else None
        worker.set_shard(executable, communicator, sampler, head)
        mapped = sum(part.size(header) for part in parts + mtp_parts.added)
        paths = tuple(communicator.describe())
        info = info._replace(mapped_bytes=mapped, layers=shard.layers, paths=paths)
    ranks = world.collect(info, RankSummary)
    return Loaded(model or found.manifest, decision, ranks, worker, pools, states, loaded_draft)


def _size_cache(
    header: Header, decision: Decision, workload: Workload, model_context: int, period: int = 1
) -> tuple[list[PoolSize], StatePoolSize | None, Capacity]:
    """Returns a model's pools twice: for the cache manager, and for the backend."""
    windows = [group.window for group in header.spec.cache_groups]
    sizes = decision.cache_tokens, workload.sequences, workload.spare_tokens(model_context)
    periods = [1 if window else period for window in windows]
    pages = tuple(map(round_up, (pool_pages(window, *sizes) for window in windows), periods))
    states = workload.state_pool(decision.cache_tokens, model_context)
    capacity = Capacity(STEP_ROWS, pages, workload.outputs, decision.context, *states)
    pools = list(map(PoolSize, windows, pages, periods))
    return pools, states if header.spec.is_recurrent else None, capacity


def _decide(
    world: World,
    header: Header,
    cluster: Cluster,
    parallel: ParallelConfig,
    workload: Workload,
    replicas: int | None,
) -> Decision:
    """Plans on rank 0, and returns its decision on every rank."""
    decision = None
    with world.together():
        if world.is_root:
            decision = decide(Planner(header, cluster, parallel, workload), replicas)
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


def _weights(model: ModelFile, parts: list[Part], device: DeviceAssignment) -> Weights:
    if device.gpu:
        return LazyWeights(model, parts, evicts=device.gpu.is_unified)
    return map_parts(model, parts)


def _join_stage(
    world: World,
    shard: Shard | None,
    parts: list[Part],
    topology: Topology,
    parallel: ParallelConfig,
) -> MpiCommunicator | None:
    """Returns the communicator of this rank's stage, or None on an idle rank."""
    everyone = world.fatal_copy()
    if not shard:
        world.fatal_copy(world.rank)
        return None
    stage = world.fatal_copy(shard.stage.ranks[0], shard.member)
    ranks = [topology.cluster.ranks[rank] for rank in shard.stage.ranks]
    group = Group(stage, world.rank, parallel.is_flat(len({rank.host for rank in ranks})))
    wire = parallel.wire_for(shard.header.is_quantized, shard.plan.exact)
    may_overlap = len(shard.plan.stages) == 1 and not any(rank.gpu for rank in ranks)
    sync, program = CollectiveConfig(wire, parallel.collectives, may_overlap), build_program(shard)
    weight_bytes = sum(part.size(shard.header) for part in parts)
    return MpiCommunicator(everyone, group, sync, program, weight_bytes, topology.compiler)

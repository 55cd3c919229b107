"""From settings to a loaded model. All ranks call these together."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from spmd.comm.group import Group
from spmd.comm.link import Link, Sync
from spmd.comm.mailbox import Mailbox
from spmd.comm.world import World
from spmd.engine import host
from spmd.engine.census import count_cluster, measure_cluster
from spmd.engine.facts import Facts, gather_facts
from spmd.engine.findings import cheap_findings
from spmd.engine.probe import Probe, Sample
from spmd.engine.readout import Readout
from spmd.engine.settings import ModelSettings, RankSettings
from spmd.engine.trace import Recorder, check_trace_path
from spmd.engine.worker import Worker
from spmd.io.cache_folder import cache_folder
from spmd.io.errors import UserError
from spmd.io.mapping import map_parts
from spmd.io.model_file import Header, Manifest
from spmd.io.resolve import resolve
from spmd.io.spec import Mixture, ModelSpec
from spmd.kernels.backend import Capacity, pages_for
from spmd.kernels.cpu import isa
from spmd.kernels.cpu.compiler import Compiler
from spmd.kernels.cpu.executable import CpuExecutable
from spmd.planning import advice
from spmd.planning.cluster import Cluster
from spmd.planning.forecast import Demand
from spmd.planning.forward import forward
from spmd.planning.plan import STEP_ROWS, Plan
from spmd.planning.search import Planner
from spmd.planning.shard import Shard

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
    plan: Plan
    context: int
    ranks: list[RankInfo]
    worker: Worker


def prepare_rank(world: World, settings: RankSettings) -> tuple[Compiler, list[Facts]]:
    threads, usable = host.claim_threads(world, settings.threads), isa.available()
    with world.together():
        chosen = next((each for each in usable if settings.kernels in (None, each.name)), None)
        if not chosen:
            names = " or ".join(each.name for each in usable)
            raise UserError(f"this processor cannot run --kernels {settings.kernels}; use {names}")
    return Compiler(chosen, cache_folder("kernels")), gather_facts(world, threads, chosen)


def own_cluster(
    world: World,
    compiler: Compiler,
    everyone: list[Facts],
    header: Header,
    is_measured: bool = True,
    afresh: bool = False,
) -> Cluster:
    cluster = count_cluster(everyone)
    with world.together():
        for finding in cheap_findings(everyone, cluster):
            if finding.level == "error":
                raise UserError(str(finding))
            if finding.level == "warning" and world.is_root:
                log.warning("Warning: %s.", finding)
    if not is_measured:
        return cluster
    memory = cluster.hosts[cluster.ranks[world.rank].host].memory / world.neighbours.size
    probe = Probe(compiler, everyone[world.rank].threads, Sample.like(header, world.size, memory))
    return measure_cluster(world, cluster, probe, afresh)


def load(world: World, settings: ModelSettings, output_rows: int, mailbox: Mailbox) -> Loaded:
    with world.together():
        if world.is_root:
            settings.cluster.check(world.size)
            if settings.trace:
                check_trace_path(settings.trace)
    manifest = _share_manifest(world, settings)
    header, wishes = manifest.header, settings.cluster
    compiler, everyone = prepare_rank(world, settings.rank)
    has_choice = world.size > 1 and wishes.named_plan == "auto"
    cluster = own_cluster(world, compiler, everyone, header, is_measured=has_choice)
    decision = None
    with world.together():
        if world.is_root:
            decision = _decide(
                Planner(header, cluster, wishes, Demand(settings.context, output_rows))
            )
            _check_rounding(header.spec, decision[0], everyone)
    plan, context = world.share(decision)

    info = RankInfo(world.host, "cpu", compiler.isa.name, everyone[world.rank].threads)
    stage = next((n for n, each in enumerate(plan.stages) if world.rank in each.ranks), None)
    shard = None if stage is None else Shard(header.spec, plan, world.rank)
    comm, own = (
        world.fatal_copy(),
        world.fatal_copy(
            len(plan.stages) if stage is None else stage, shard.member if shard else 0
        ),
    )
    worker = Worker(mailbox, Recorder(world, settings.trace) if settings.trace else None)
    if shard:
        program, parts = forward(shard, header.formats), shard.parts()
        mapped = sum(part.size(header) for part in parts)
        hosts = len({cluster.ranks[rank].host for rank in shard.stage.ranks})
        group = Group(own, world.rank, wishes.is_flat(hosts))
        sync = Sync(wishes.wire_for(header.is_quantised, plan.exact), wishes.collectives)
        link = Link(comm, group, sync, program, mapped, compiler)
    with world.together():
        if shard:
            if not world.is_root:
                manifest.check_local_copy()
            capacity, weights = Capacity(STEP_ROWS, pages_for(context)), map_parts(manifest, parts)
            executable = CpuExecutable(program, weights, capacity, compiler, info.threads, link)
    if shard:
        link.tune()
        worker.take_on(executable, link, Readout(mailbox, shard) if shard.has_logits else None)
        info = info._replace(mapped_bytes=mapped, layers=shard.layers, paths=tuple(link.describe()))
    return Loaded(manifest, plan, context, world.collect(info), worker)


def _decide(planner: Planner) -> tuple[Plan, int]:
    choice = planner.choose()
    if not choice.fits:
        raise UserError(advice.refusal(choice, advice.remedies(planner, choice)))
    for remark in advice.remarks(planner, choice):
        log.info(remark)
    return choice.forecast.plan, choice.context


def _share_manifest(world: World, settings: ModelSettings) -> Manifest:
    manifest = None
    with world.together():
        if world.is_root:
            bound = os.sched_getaffinity(0)
            os.sched_setaffinity(0, host.granted_cpus())  # a repack may use the idle ranks' cores
            path = resolve(settings.model, settings.quant, settings.tokenizer, settings.rope_theta)
            manifest = Manifest.read(path)
            os.sched_setaffinity(0, bound)
            is_given = path == Path(settings.model).expanduser()
            if is_given and settings.quant not in (None, manifest.header.quant):
                raise UserError(
                    f"{manifest.path} is already {manifest.header.quant}; "
                    f"for --quant {settings.quant}, give the model that it was made from"
                )
    return world.share(manifest)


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

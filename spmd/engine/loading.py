"""From settings to a loaded model. All ranks call these together."""

import os
from pathlib import Path
from typing import NamedTuple

from spmd.comm.group import Group
from spmd.comm.link import Link, Sync
from spmd.comm.mailbox import Mailbox
from spmd.comm.world import World
from spmd.engine import host
from spmd.engine.context import choose_context
from spmd.engine.readout import Readout
from spmd.engine.settings import ClusterSettings, ModelSettings
from spmd.engine.trace import Recorder, check_trace_path
from spmd.engine.worker import Worker
from spmd.io.cache_folder import cache_folder
from spmd.io.errors import UserError
from spmd.io.mapping import map_parts
from spmd.io.model_file import Header, Manifest
from spmd.io.resolve import resolve
from spmd.io.spec import Mixture
from spmd.kernels.backend import Capacity, pages_for
from spmd.kernels.cpu import isa
from spmd.kernels.cpu.compiler import Compiler
from spmd.kernels.cpu.executable import CpuExecutable
from spmd.kernels.formats import FORMATS, IntegerFormat
from spmd.planning.forward import forward
from spmd.planning.layouts import lay_out
from spmd.planning.plan import Plan
from spmd.planning.shard import Shard

STEP_ROWS = 256  # the most tokens in one step


class RankInfo(NamedTuple):
    host: str
    device: str
    kernels: str
    threads: int
    mapped_bytes: int
    layers: tuple[float, float]  # from the first up to the second; a half is a layer's attention
    paths: list[str]  # what tuning chose


class Loaded(NamedTuple):
    manifest: Manifest
    plan: Plan
    context: int
    ranks: list[RankInfo]
    worker: Worker
    group: Group


def load(world: World, settings: ModelSettings, mailbox: Mailbox) -> Loaded:
    cluster = settings.cluster
    threads = host.claim_threads(world, settings.threads)
    with world.together():
        cluster.check(world.size)
        if settings.trace and world.is_root:
            check_trace_path(settings.trace)
        compiler = Compiler(_instruction_set(settings.kernels), cache_folder("kernels"))
    manifest = _share_manifest(world, settings)
    header, spec = manifest.header, manifest.spec
    stages = cluster.stages or (world.size if cluster.plan == "pipeline" else 1)
    wanted = settings.context or spec.context
    plan = lay_out(header, [1] * world.size, stages, wanted, cluster.exact, cluster.experts)
    shard = Shard(spec, plan, world.rank)
    _check_rounding(world, shard, compiler.isa)
    program, parts = forward(shard, header.formats), shard.parts()
    resident = sum(part.size(header) for part in parts if part.is_read_whole)
    context = choose_context(world, settings.context, spec.context, program, resident)
    group = _join_stage(world, shard, cluster)
    sync = Sync(_wire(cluster, header), cluster.collectives)
    link = Link(world.fatal_copy(), group, sync, program, resident, compiler)
    with world.together():
        if not world.is_root:
            manifest.check_local_copy()
        capacity, weights = Capacity(STEP_ROWS, pages_for(context)), map_parts(manifest, parts)
        executable = CpuExecutable(program, weights, capacity, compiler, threads, link)
    link.tune()
    readout = Readout(mailbox, shard) if shard.has_logits else None
    recorder = Recorder(world, settings.trace) if settings.trace else None
    blocks = shard.stage.blocks
    layers = blocks.start / 2, min(blocks.stop / 2, len(spec.layers))
    mapped = sum(part.size(header) for part in parts)
    info = RankInfo(world.host, "cpu", compiler.isa.name, threads, mapped, layers, link.describe())
    worker = Worker(executable, link, mailbox, readout, recorder)
    return Loaded(manifest, plan, context, world.collect(info), worker, group)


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


def _join_stage(world: World, shard: Shard, cluster: ClusterSettings) -> Group:
    comm = world.fatal_copy(shard.plan.stages.index(shard.stage), shard.member)
    return Group(comm, world.rank, cluster.is_flat(len(set(comm.allgather(world.host)))))


def _wire(cluster: ClusterSettings, header: Header) -> str:
    """A quantised model rounds its activations to 8 bits anyway."""
    if cluster.wire != "auto":
        return cluster.wire
    if cluster.exact or cluster.collectives == "mpi":
        return "f32"
    formats = (FORMATS[name] for name in header.formats.values())
    return "q8" if any(isinstance(format, IntegerFormat) for format in formats) else "f16"


def _instruction_set(name: str | None) -> isa.InstructionSet:
    usable = {each.name: each for each in isa.available()}
    if name and name not in usable:
        raise UserError(f"this processor cannot run --kernels {name}; use {' or '.join(usable)}")
    return usable[name] if name else isa.available()[0]


def _check_rounding(world: World, shard: Shard, own: isa.InstructionSet) -> None:
    """The ranks of a stage each pick the experts by themselves, so they must round alike."""
    fuses = world.collect(own.has_fma_and_f16)
    routes = any(isinstance(shard.spec.half(block), Mixture) for block in shard.stage.blocks)
    with world.together():
        if shard.plan.exact and len(set(fuses)) > 1:
            problem = "cannot give the same bits for --exact"
        elif routes and len({fuses[rank] for rank in shard.stage.ranks}) > 1:
            problem = "could pick different experts"
        else:
            return
        raise UserError(
            f"ranks with and without fused multiply-add {problem}; "
            "leave out the processors without AVX2, or give --kernels portable"
        )

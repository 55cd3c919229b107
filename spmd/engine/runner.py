"""A model loaded on every rank. Rank 0 orders the steps, and the others follow."""

import os
import resource
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from spmd.comm.collectives import MpiLink, traffic_per_row
from spmd.comm.world import World
from spmd.engine import host
from spmd.engine.context import choose_context
from spmd.engine.settings import ModelSettings
from spmd.io.cache_folder import cache_folder
from spmd.io.errors import UserError
from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest
from spmd.io.resolve import resolve
from spmd.kernels.backend import Capacity, Executable, Segment, pages_for
from spmd.kernels.cpu import isa
from spmd.kernels.cpu.compiler import Compiler
from spmd.kernels.cpu.executable import CpuExecutable
from spmd.kernels.formats import Floats
from spmd.kernels.ops import Experts, Program, Rows
from spmd.planning.forward import forward
from spmd.planning.shard import tensor_parallel

STEP_ROWS = 256  # the most tokens in one step


class Cost(NamedTuple):
    """What steps took on one rank."""

    compute_ms: float = 0
    sync_ms: float = 0
    sent_bytes: float = 0
    recv_bytes: float = 0


class RankInfo(NamedTuple):
    host: str
    device: str
    kernels: str
    threads: int
    mapped_bytes: int


class RankReport(NamedTuple):
    peak_rss_bytes: int
    mean_step: Cost  # since the last report


Order = Sequence[Segment] | Literal["report", "stop"]


class Runner:
    def __init__(self, world: World, settings: ModelSettings) -> None:
        """All ranks call this together."""
        self.world = world
        threads = host.claim_threads(world, settings.threads)
        self.manifest = _share_manifest(world, settings)
        spec = self.manifest.spec
        shard = tensor_parallel(spec, world.rank, world.size)
        program, parts = forward(spec, shard), shard.parts(spec)
        mapped_bytes = sum(part.size(self.manifest) for part in parts)
        resident = sum(p.size(self.manifest) for p in parts if p.is_read_whole(self.manifest))
        self.context = choose_context(world, settings.context, spec.context, program, resident)
        link = MpiLink(world)
        with world.together():
            if not world.is_root:
                self.manifest.check_local_copy()
            compiler = Compiler(_instruction_set(settings.kernels), cache_folder("kernels"))
            capacity = Capacity(STEP_ROWS, pages_for(self.context))
            weights = map_parts(self.manifest, parts)
            self._executable: Executable = CpuExecutable(
                program, weights, capacity, compiler, threads, link
            )
        self.ranks = world.collect(
            RankInfo(world.host, "cpu", compiler.isa.name, threads, mapped_bytes)
        )
        self._check_routing(program, compiler.isa)
        self.last_step = Cost()
        self._traffic = traffic_per_row(program)
        self._total, self._steps = np.zeros(len(Cost._fields)), 0

    @contextmanager
    def leading(self) -> Iterator[None]:
        """On rank 0, around its calls to `step` and `report`."""
        problem = None
        try:
            yield
        except UserError as error:  # raised between steps, so the others are listening
            problem = error
        self.world.share("stop")
        with self.world.together():
            self._executable.close()
            if problem:
                raise problem

    def follow(self) -> None:
        """On the other ranks: does what rank 0 orders, until it is done."""
        order: Order
        while (order := self.world.share(None)) != "stop":
            if order == "report":
                self._report()
            else:
                self._run(order)
        with self.world.together():
            self._executable.close()

    def step(self, batch: Sequence[Segment]) -> Floats:
        """The wanted rows' logits, valid until the next step."""
        return self._run(self.world.share(batch))[:, : self.manifest.spec.vocabulary]

    def check_tokens(self, tokens: Sequence[int]) -> None:
        if (highest := max(tokens, default=0)) >= self.manifest.spec.vocabulary:
            raise UserError(f"the tokenizer gave id {highest}, which the model has no row for")

    def report(self) -> list[RankReport]:
        self.world.share("report")
        return self._report()

    def _run(self, batch: Sequence[Segment]) -> Floats:
        logits = self._executable.run(batch)
        tokens = sum(len(segment.tokens) for segment in batch)
        each_token, each_output = self._traffic[Rows.TOKENS], self._traffic[Rows.OUTPUTS]
        self.last_step = Cost(
            *self._executable.timing(),
            tokens * each_token.sent + len(logits) * each_output.sent,
            tokens * each_token.received + len(logits) * each_output.received,
        )
        self._total += self.last_step
        self._steps += 1
        return logits

    def _report(self) -> list[RankReport]:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        mean = Cost(*(self._total / max(self._steps, 1)).tolist())
        self._total[:], self._steps = 0, 0
        return self.world.collect(RankReport(peak, mean))

    def _check_routing(self, program: Program, own: isa.InstructionSet) -> None:
        """Every rank picks the experts by itself, so all must round alike."""
        roundings = set(self.world.collect(own.has_fma_and_f16))
        with self.world.together():
            if len(roundings) > 1 and any(isinstance(op, Experts) for op in program.ops):
                raise UserError(
                    "ranks with and without fused multiply-add could pick different experts; "
                    "leave out the processors without AVX2, or give --kernels portable"
                )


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


def _instruction_set(name: str | None) -> isa.InstructionSet:
    usable = {each.name: each for each in isa.available()}
    if name and name not in usable:
        raise UserError(f"this processor cannot run --kernels {name}; use {' or '.join(usable)}")
    return usable[name] if name else isa.available()[0]

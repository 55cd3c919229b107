"""Times every collective on the cluster at hand."""

from collections.abc import Iterator, Sequence
from itertools import product

from tqdm import tqdm

from spmd.comm import wire
from spmd.comm.group import Group
from spmd.comm.script import PLAY, Player
from spmd.comm.stopwatch import time_scripts
from spmd.comm.trials import Trial, Trials
from spmd.comm.tuning import Tuner
from spmd.comm.window import BARRIER
from spmd.comm.wire import Wire
from spmd.distributed.messages import all_gather
from spmd.distributed.mpi import MPI
from spmd.distributed.world import World
from spmd.io.cache_folder import cache_folder
from spmd.kernels.runtime import isa
from spmd.kernels.runtime.compiler import Compiler
from spmd.record import Record
from spmd.topology.links import Links

OPS = ("allreduce", "allgather", "alltoall")  # those that a model sends


class Result(Record, frozen=True):
    op: str
    size: int  # in bytes, as f32
    algorithm: str
    path: str
    wire: str
    time_us: float
    algbw: float  # in GB/s
    busbw: float
    wrong: int


class Report(Record, frozen=True):
    ranks: int
    hosts: list[str]
    links: Links | None
    ring: tuple[int, ...]
    results: list[Result]
    slower: Sequence[str] = ()  # than the baseline


def measure(
    world: World, ops: Sequence[str], sizes: Sequence[int], wire_name: str, repeats: int
) -> Report:
    """All ranks call this together. On one host, each rank counts as a host, too."""
    comm, names = world.fatal_copy(), world.collect(world.host, str)
    has_network = world.neighbours.size < world.size
    format = Wire(wire_name.replace("auto", "q8" if has_network else "f32"), wire.LONG_BLOCK)
    with world.together():
        compiler = Compiler(isa.available()[0], cache_folder("kernels"))
        compiler.load([PLAY, BARRIER, *format.kernels, *format.plain.kernels, *wire.F32.kernels])
    player = Player(world.fatal_copy(), 0, compiler)
    group = Group(comm, world.rank, is_flat=not has_network)
    tuning = None
    if world.size > 1:
        tuning = Tuner(group, player, format, "auto").tune(["allreduce", "allgather"], afresh=True)
    # Within one host, a model's `auto` is shared memory unless the wire is quantised.
    is_shared = not has_network and format.name == "f32"
    default = Group(comm, world.rank, is_flat=False) if is_shared else group
    trials, results = Trials(group, default, player, tuning, format), list[Result]()
    cases = list(product(dict.fromkeys(ops or OPS), sizes))
    for op, size in tqdm(cases, "Timing", delay=0.5, leave=False, disable=not world.is_root):
        results += _results(comm, op, size, trials.make(op, size), repeats)
    default.close()
    if default is not group:
        group.close()
    hosts = [names[members[0]] for members in group.hosts]
    return Report(world.size, hosts, tuning.links if tuning else None, group.ring, results)


def _results(comm: MPI.Comm, op: str, size: int, trial: Trial, repeats: int) -> Iterator[Result]:
    """Yields each algorithm's result at its best chunk size."""
    wrong = [sum(all_gather(comm, trial.count_wrong(entry), int)) for entry in trial.entries]
    times = time_scripts(comm, [entry.script for entry in trial.entries], 0.02, repeats)
    timed = list(zip(times, wrong, trial.entries, strict=True))
    for algorithm in dict.fromkeys(entry.algorithm for entry in trial.entries):
        own = [each for each in timed if each[2].algorithm == algorithm]
        seconds, _, entry = min(own, key=lambda each: each[0])
        rate, errors = size / seconds / 1e9, sum(each[1] for each in own)
        figures = seconds * 1e6, rate, rate * trial.bus_factor
        yield Result(op, size, algorithm, str(entry.path), entry.wire, *figures, errors)

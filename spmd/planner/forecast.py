"""A plan's memory and speed on a cluster, before anything loads."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import PAGE
from spmd.kernels.opencl.shapes import ATTENTION_PARTS
from spmd.parallel.config import ParallelConfig
from spmd.parallel.mtp import MtpPlan
from spmd.parallel.plan import STEP_ROWS, Plan, Stage, chunk_rows
from spmd.planner.cache_size import pool_pages
from spmd.planner.cost_model import SHARED_BUFFERS, CostModel
from spmd.planner.op_costs import Work
from spmd.planner.stages import tokenizer_bytes
from spmd.planner.traffic import Fabric, relay_seconds
from spmd.planner.workload import Workload
from spmd.topology.cluster import WITHIN_HOST, Cluster, Host, Rank, through_a_switch

PROMPT = 512  # tokens in the prefill that is forecast
DEPTH = 32  # tokens in the cache at the decode that is forecast
MAX_PAGES = 1 << 20  # where the search for the longest context ends
# `benchmarks/forecasts.py` checks these against real runs.
BASE_BYTES = 139e6  # Python, MPI and the libraries
DRIVER_BYTES = 85e6  # of OpenCL, as PoCL takes
TUNING_BYTES = 10e6  # that trying out collectives leaves behind
STEP_SECONDS = 450e-6  # Python's part of a step
CALL_SECONDS = 1e-6
OVERLAP_FRACTION = 0.75  # of a prefill's waits for the link, that compute can overlap
JITTER = 0.08  # the relative deviation of a rank's time between two syncs
CROWDED_SECONDS = 20e-6  # for a collective, for each rank that shares a core

Array = NDArray[np.float64]


class RankForecast(NamedTuple):
    """Each array has a value for every rank. Times and traffic are for a decoded token."""

    weight_bytes: Array
    other_bytes: Array
    process_bytes: Array  # on the host, wherever the rest is
    compute_s: Array
    sync_s: Array  # without the waits for slower ranks and other stages
    sent_bytes: Array
    recv_bytes: Array
    slot_bytes: Array  # of recurrent state
    draft_row_bytes: Array  # that a sequence's slot keeps for each draft token
    kv_bytes_per_token: dict[int | None, Array]  # by the window of the caches


class MtpForecast(NamedTuple):
    plan: MtpPlan
    draft_s: float  # for one draft token
    syncs: int  # its collectives
    speedup: float


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    cluster: Cluster
    workload: Workload
    model_context: int
    ranks: RankForecast
    decode_s: float
    network_s: float  # the part of that which is sync
    prefill_s: float  # for a token
    position_s: float  # that each cached position adds to a token, in layers without a window
    mtp: MtpForecast | None = None  # if there is one, `ranks` counts its memory, but not its time

    def seconds(self, workload: Workload, depth: int = 0) -> float:
        """`depth` is how many more positions are cached than in the short context of `decode_s`."""
        return workload.seconds(self.decode_s, self.prefill_s) + depth * self.position_s

    def memory(self, context: int) -> Array:
        return self.sharded_bytes(context) + self.ranks.other_bytes + self.ranks.process_bytes

    def sharded_bytes(self, context: int) -> Array:
        """Returns each rank's bytes that grow and shrink with its share."""
        return self.ranks.weight_bytes + self.kv_bytes(context) + self.state_bytes(context)

    def kv_bytes(self, context: int) -> Array:
        """Returns the size of each rank's KV cache."""
        tokens, sequences = context + self.workload.reserved_tokens, self.workload.sequences
        total = np.zeros(len(self.cluster.ranks))
        spare = self.workload.spare_tokens(self.model_context)
        for window, per_token in self.ranks.kv_bytes_per_token.items():
            total += per_token * pool_pages(window, tokens, sequences, spare) * PAGE
        return total

    def state_bytes(self, context: int) -> Array:
        """Returns the size of each rank's recurrent state, with its snapshots."""
        pool = self.workload.state_pool(context + self.workload.reserved_tokens, self.model_context)
        return pool.bytes(self.ranks.slot_bytes, self.ranks.draft_row_bytes)

    def shortfalls(self, context: int) -> Array:
        """Returns the bytes that each memory pool lacks. A negative value is room to spare."""
        cluster, hosts = self.cluster, [rank.host for rank in self.cluster.ranks]
        used = cluster.by_pool(self.sharded_bytes(context) + self.ranks.other_bytes)
        used += np.bincount(hosts, self.ranks.process_bytes, len(used))
        return used - [pool.memory for pool in cluster.pools]

    @cached_property
    def longest_context(self) -> int:
        """The most tokens of cache that fit. A windowed group stops growing, so it is searched."""
        pages = range(1, MAX_PAGES)
        return PAGE * bisect_left(pages, True, key=lambda n: any(self.shortfalls(n * PAGE) > 0))


class Forecaster:
    def __init__(
        self, cost_model: CostModel, cluster: Cluster, parallel: ParallelConfig, workload: Workload
    ) -> None:
        self._cost_model, self._cluster, self._parallel = cost_model, cluster, parallel
        self._spec, self._draft = cost_model.header.spec, _forecast_draft(workload)
        self._workload = workload
        self.forecast = cache(self._forecast)

    def _forecast(self, plan: Plan) -> Forecast:
        cluster, size = self._cluster, len(self._cluster.ranks)
        ranks = RankForecast._make([*np.zeros((9, size)), defaultdict(lambda: np.zeros(size))])
        ranks.process_bytes[:] = [BASE_BYTES + DRIVER_BYTES * bool(r.gpu) for r in cluster.ranks]
        ranks.process_bytes[0] += tokenizer_bytes(self._spec.vocabulary)
        if draft := self._draft:
            ranks.weight_bytes[0] += draft.weight_bytes[0]
            ranks.other_bytes[0] += draft.other_bytes[0]
            ranks.slot_bytes[0] += draft.slot_bytes[0]
            ranks.draft_row_bytes[0] += draft.draft_row_bytes[0]
            for window, per_token in draft.kv_bytes_per_token.items():
                ranks.kv_bytes_per_token[window][0] += per_token[0]
        threads: Counter[int] = Counter()
        for rank in plan.ranks:
            threads[cluster.ranks[rank].host] += cluster.ranks[rank].threads
        crowding = {host: max(n / cluster.hosts[host].cores, 1) for host, n in threads.items()}
        rows = chunk_rows(PROMPT, len(plan.stages))
        stages = np.array(
            [self._stage(plan, stage, crowding, rows, ranks) for stage in plan.stages]
        )
        times, position = stages[:, :3], float(stages[:, 3].sum())
        for n, (stage, following) in enumerate(pairwise(plan.stages)):
            senders, receivers = list(stage.ranks), list(following.ranks)
            hosts = {cluster.ranks[rank].host for rank in (senders[0], *receivers)}
            link, row_bytes = cluster.slowest_link(list(hosts)), 4 * self._spec.hidden
            row_bytes += sum(x.row_bytes for x in self._spec.carried(following.first_sublayer))
            each = row_bytes * -(-len(receivers) // len(senders))
            times[n] += link.seconds(each), link.seconds(each), link.seconds(rows * each)
            ranks.sync_s[senders] += link.seconds(each)
            ranks.sent_bytes[senders] += row_bytes * len(receivers) / len(senders)
            ranks.recv_bytes[receivers] += row_bytes
        # Later stages get the step's command while they wait, and earlier ones have no candidates.
        for stage in plan.stages[0], plan.stages[-1]:
            times[-1] += relay_seconds(cluster, list(dict.fromkeys([0, *stage.ranks])))
        decode, network, chunk = times.sum(axis=0).tolist()
        prefill = chunk + (PROMPT / rows - 1) * times[:, 2].max()
        decode += STEP_SECONDS
        workload, context = self._workload, self._spec.context
        return Forecast(
            plan, cluster, workload, context, ranks, decode, network, prefill / PROMPT, position
        )

    def _stage(
        self, plan: Plan, stage: Stage, crowding: dict[int, float], rows: int, ranks: RankForecast
    ) -> tuple[float, float, float, float]:
        """Fills in `ranks`. Returns seconds: of a token, its sync, `rows` rows, and a position."""
        members, own = list(stage.ranks), [self._cluster.ranks[rank] for rank in stage.ranks]
        crowd = np.array([crowding[rank.host] for rank in own])
        *speeds, stalled = np.array([rank.speeds for rank in own]).T
        # While one rank is stalled, those that it syncs with stand still too.
        others_running = np.prod(1 - stalled, keepdims=True) / (1 - stalled)
        read, rate, float_rate = speeds * others_running / crowd
        wire = self._parallel.wire_for(self._cost_model.header.is_quantized, plan.exact)
        fabric, switching = Fabric(self._cluster, members, wire, self._parallel), crowd.max() - 1
        on_gpu, shares = np.array([bool(rank.gpu) for rank in own]), np.array(stage.shares)
        buffers = len(SHARED_BUFFERS) + on_gpu * ATTENTION_PARTS * shares / shares.sum()
        ranks.other_bytes[members] += STEP_ROWS * 4 * self._spec.hidden * buffers
        sublayers = self._cost_model.stage(plan, stage, self._cluster.is_heterogeneous(members))
        compute = sync = busy = chunk = chunk_sync = waits = staging = position = 0.0
        activations = {}  # sublayers that differ only in their weights' formats share theirs
        for sublayer, count, priced in sublayers:
            work, is_logits = Work(*priced.work.T), sublayer == self._spec.sublayer_count - 1
            window = self._cost_model.window(sublayer)
            position_bytes = work.kv_bytes + work.shared_kv_bytes
            read_bytes = work.read_bytes + position_bytes * min(window or DEPTH, DEPTH)
            token = (
                np.maximum(read_bytes / read, work.unpack_ops / rate) + work.calls * CALL_SECONDS
            )
            float_ops = work.other_ops + work.attention_ops * _mean_attended(window)
            prefill = rows * (work.matmul_ops / rate + float_ops / float_rate)
            prefill += work.weight_bytes * (sublayer >= 0) / read
            compute += count * token.max()
            attending = np.maximum(position_bytes / read, work.attention_ops / float_rate)
            position += count * attending.max() * (not window)
            # What follows the last write to a cache is computed only for the prompt's last row.
            late = range(self._spec.last_caching_sublayer + 1, stage.last_sublayer + 1)
            with_all_rows = count - sum(
                n in stage.sublayers and self._cost_model.are_alike(sublayer, n) for n in late
            )
            chunk += with_all_rows * prefill.max()
            chunk += (count - with_all_rows) * token.max() * rows / PROMPT
            ranks.weight_bytes[members] += count * work.weight_bytes
            ranks.kv_bytes_per_token[window][members] += count * work.kv_bytes
            ranks.slot_bytes[members] += count * work.state_bytes
            ranks.draft_row_bytes[members] += count * work.draft_bytes
            max_rows = self._workload.outputs if is_logits else STEP_ROWS
            activations[self._spec.sublayer(sublayer)] = work.row_bytes * max_rows
            ranks.compute_s[members] += count * token
            for op in priced.collectives:
                one, bulk = fabric.price(op, 1), fabric.price(op, rows)
                sync += count * (one.seconds + switching * CROWDED_SECONDS)
                busy, chunk_sync = (
                    busy + count * one.busy,
                    chunk_sync + with_all_rows * bulk.seconds,
                )
                waits += with_all_rows * min(bulk.waiting, prefill.max())
                staging = max(staging, STEP_ROWS * float(one.received.max()))
                ranks.sent_bytes[members] += count * one.sent
                ranks.recv_bytes[members] += count * one.received
        ranks.other_bytes[members] += sum(activations.values())
        sync = max(sync, busy - compute)
        ranks.sync_s[members] += sync
        sync += compute * JITTER * _expected_maximum(len(members))
        ranks.process_bytes[members] += 2 * staging + TUNING_BYTES * bool(busy)
        waits *= len(plan.stages) == 1 and not on_gpu.any()
        # Overlapping sync with compute splits the rows, which reads the weights a second time.
        hidden = max(OVERLAP_FRACTION * waits - compute, 0)
        return compute + sync, sync, chunk + chunk_sync - hidden, position


def _expected_maximum(count: int) -> float:
    """Returns how many deviations the slowest of so many ranks lags, by Blom's approximation."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


def _mean_attended(window: int | None) -> float:
    """Returns how many positions a row of the prompt attends to, on average."""
    widest = min(window or PROMPT, PROMPT)
    return widest - widest**2 / (2 * PROMPT)


def _forecast_draft(workload: Workload) -> RankForecast | None:
    """Returns the figures of the draft model alone on one rank, if there is a draft model."""
    if not workload.draft:
        return None
    spec = workload.draft.spec
    alone = Cluster([Host("", 0, 1)], [Rank(0, 1)], through_a_switch([WITHIN_HOST]))
    forecaster = Forecaster(
        CostModel(workload.draft), alone, ParallelConfig(), Workload(sequences=workload.sequences)
    )
    return forecaster.forecast(Plan.equal_shares(spec, 1)).ranks

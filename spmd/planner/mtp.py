"""What a model's MTP head adds to a plan's forecast, for each way in which it could run."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from spmd.io.header import Header
from spmd.kernels.backend import MAX_DRAFT, PAGE
from spmd.parallel.config import ParallelConfig
from spmd.parallel.mtp import FREQUENT_PART, SPECIAL_PART, MtpPlan
from spmd.parallel.shard import Shard
from spmd.planner.cost_model import CostModel
from spmd.planner.forecast import Forecast, Forecaster, MtpForecast, RankForecast
from spmd.planner.op_costs import Work
from spmd.planner.workload import PROMPT_PER_ANSWER, Workload
from spmd.topology.cluster import Cluster

ACCEPTANCE = 0.7  # that is assumed of a head's first draft token; a running job learns its own
MIN_SAVING = 0.01  # of a step, for which a reduced vocabulary is worth its memory


class MtpForecaster:
    def __init__(
        self, header: Header, cluster: Cluster, parallel: ParallelConfig, workload: Workload
    ) -> None:
        assert header.mtp
        self._header, self._cluster, self._workload = header, cluster, workload
        self._cost_model = CostModel(header.mtp, workload.quantizes_cache)
        alone = Workload(sequences=workload.sequences)
        self._forecast = Forecaster(self._cost_model, cluster, parallel, alone).forecast

    def options(self, target: Forecast) -> Iterator[Forecast]:
        """Yields the forecast with the head, split or not, from a reduced vocabulary or not."""
        placement, vocabulary = self._workload.mtp_placement, self._workload.mtp_vocabulary
        for is_split in (True, False) if placement == "auto" else (placement == "split",):
            plan = MtpPlan(is_split, 0).within(target.plan)
            head, (stage,) = self._forecast(plan), plan.stages
            sublayers = self._cost_model.stage(
                plan, stage, self._cluster.is_heterogeneous(stage.ranks)
            )
            ranks = [self._cluster.ranks[rank] for rank in stage.ranks]
            syncs = sum(len(priced.collectives) for *_, priced in sublayers)
            draft_s = head.decode_s
            lm_head = next(priced for index, _, priced in sublayers if index == stage.last_sublayer)
            speeds = [rank.speeds.read_bytes_per_s for rank in ranks]
            lm_head_s = float(max(Work(*lm_head.work.T).read_bytes / np.array(speeds)))
            saved_s = lm_head_s * (1 - FREQUENT_PART - SPECIAL_PART)
            # A token that cannot be drafted costs about a step, and each other one saves this.
            saving = saved_s / target.decode_s
            limits = {"auto": [saving] * (saving > MIN_SAVING) + [0], "reduced": [math.inf]}
            for max_missed in limits.get(vocabulary, [0]):
                own, seconds = MtpPlan(is_split, max_missed), draft_s - saved_s * bool(max_missed)
                mtp = MtpForecast(own, seconds, syncs, self._speedup(target, head, seconds))
                yield replace(target, ranks=self._with_memory(target, head, own), mtp=mtp)

    def _speedup(self, target: Forecast, head: Forecast, draft_s: float) -> float:
        """Returns what one draft token a step would gain."""
        workload = self._workload
        if len(target.plan.stages) > 1 and workload.concurrency > 1:  # it never drafts then
            return 1
        step = workload.seconds(target.decode_s + draft_s, target.prefill_s + head.prefill_s)
        more_rows = 1 + ACCEPTANCE * PROMPT_PER_ANSWER
        return target.seconds(workload) * (1 + ACCEPTANCE) / (step + more_rows * target.prefill_s)

    def _with_memory(self, target: Forecast, head: Forecast, mtp: MtpPlan) -> RankForecast:
        header, size = self._header, len(self._cluster.ranks)
        weight_bytes, state_bytes = np.zeros((2, size))
        for rank in head.plan.ranks:
            parts = mtp.parts(Shard(header, target.plan, rank))
            weight_bytes[rank] = sum(part.size(header) for part in parts.added)
            state_bytes[rank] = 4 * header.spec.hidden
        kv_bytes = defaultdict(lambda: np.zeros(size), target.ranks.kv_bytes_per_token)
        window = header.spec.cache_groups[header.spec.mtp_cache_group].window
        # A hidden state is kept for each page, and for each sequence's latest rows.
        own = head.ranks.kv_bytes_per_token[window] + state_bytes / PAGE
        kv_bytes[window] = kv_bytes[window] + own
        latest = state_bytes * self._workload.sequences * (MAX_DRAFT + 2)
        return target.ranks._replace(
            weight_bytes=target.ranks.weight_bytes + weight_bytes,
            other_bytes=target.ranks.other_bytes + head.ranks.other_bytes + latest,
            kv_bytes_per_token=kv_bytes,
        )

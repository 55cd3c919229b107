"""Choosing a plan. Quick bounds rank the candidates, and forecasts decide among the best."""

from functools import cache
from typing import NamedTuple

import numpy as np

from spmd.errors import UserError
from spmd.io.header import Header
from spmd.parallel.config import ParallelConfig
from spmd.parallel.plan_file import read_plan
from spmd.planner.candidates import Candidates, Groups, fill
from spmd.planner.cost_model import CostModel
from spmd.planner.forecast import Forecast, Forecaster
from spmd.planner.layouts import lay_out
from spmd.planner.mtp import MtpForecaster
from spmd.planner.workload import Workload
from spmd.topology.cluster import Cluster

AMPLE_CONTEXT = 32768  # by default, no speed is given up for a longer one
CONTEXT_WORTH = 0.3  # below that, twice the context is worth 2 ** 0.3 times the time
MIN_CONTEXT = 512
TIE = 1.02  # among plans this close to the fastest, the simplest wins
MAX_FORECAST_RANKS = 400  # summed over the candidates that get a forecast
MAX_REFITS = 3  # how often shares are adjusted to fit memory


class PlanChoice(NamedTuple):
    forecast: Forecast
    context: int  # tokens of cache

    @property
    def shortfall(self) -> float:
        return float(self.forecast.shortfalls(self.context).clip(0).sum())

    @property
    def fits(self) -> bool:
        return not self.shortfall


class Planner:
    def __init__(
        self,
        model: Header | CostModel,
        cluster: Cluster,
        parallel: ParallelConfig,
        workload: Workload,
    ) -> None:
        self.cost_model = (
            model if isinstance(model, CostModel) else CostModel(model, workload.quantizes_cache)
        )
        self.header, self.cluster = self.cost_model.header, cluster
        self.parallel, self.workload = parallel, workload
        trained, asked = self.header.spec.context, workload.context
        parallel.check(len(cluster.ranks))
        workload.check()
        if workload.mtp == "always" and not self.header.mtp:
            raise UserError("this model has no multi-token head for --draft mtp; try --draft auto")
        if asked and asked > trained:
            raise UserError(f"--context {asked} is more than the model's limit of {trained}")
        self.asked_tokens = asked = workload.cache_tokens or asked  # of cache
        # A host's ranks keep one plan for every job, so that a request always gives the same text.
        self._objective = workload if len(cluster.hosts) > 1 else Workload()
        usual = self.header.spec.default_context
        ample, least = asked or min(usual, AMPLE_CONTEXT), asked or min(usual, MIN_CONTEXT)
        self._contexts = sorted({max(ample >> n, least) for n in (0, 1, 2, 3, 5, 7)}, reverse=True)
        self._draft_bytes = CostModel(workload.draft).loads(0).read.sum() if workload.draft else 0
        self._candidates = Candidates(self.cost_model, cluster, parallel, workload)
        self._forecast = Forecaster(self.cost_model, cluster, parallel, workload).forecast
        self._fit, self.choose = cache(self._fit_cache), cache(self._choose)

    @property
    def is_recurrent(self) -> bool:
        """Whether the model or its draft model has recurrent layers."""
        return any(each.spec.is_recurrent for each in (self.header, self.workload.draft) if each)

    def _choose(self) -> PlanChoice:
        """An MTP head is fitted into the plan afterwards, as another plan may change the text."""
        plain = self._choose_plan()
        if self.workload.mtp == "never" or not self.header.mtp:
            return plain
        head = MtpForecaster(self.header, self.cluster, self.parallel, self.workload)
        choices = [plain] * (self.workload.mtp == "auto")
        choices += map(self._with_context, head.options(plain.forecast))

        def cost(choice: PlanChoice) -> tuple[float, float]:
            speedup = choice.forecast.mtp.speedup / TIE if choice.forecast.mtp else 1
            return choice.shortfall, min(choice.context, AMPLE_CONTEXT) ** -CONTEXT_WORTH / speedup

        return min(choices, key=cost)

    def _choose_plan(self) -> PlanChoice:
        """Returns the best trade of speed against context, or the nearest miss if nothing fits."""
        if self.parallel.plan_file:
            plan = read_plan(self.parallel, self.header.spec, len(self.cluster.ranks))
            return self._with_context(self._forecast(plan))
        counts = self._candidates.counts()
        is_free = self.parallel.named_plan == "auto" and not self.parallel.shares
        if choice := self._best(counts if is_free else counts[-1:], MAX_FORECAST_RANKS):
            return choice
        groupings, least = list(self._candidates.groupings(counts[-1])), self._contexts[-1]
        leanest = sorted(groupings, key=lambda groups: -self._candidates.spare(groups, least))
        tried = (self._with_context(self._fit(groups, least).forecast) for groups in leanest[:2])
        return min(tried, key=lambda choice: choice.shortfall)

    def would_fit(self) -> bool:
        candidates, least = self._candidates, self._contexts[-1]
        groupings = candidates.groupings(candidates.counts()[-1])
        return any(candidates.spare(each, least) > 0 for each in groupings) and self.choose().fits

    def by_rank_count(self) -> dict[int, PlanChoice | None]:
        """Returns the best plan for each number of working ranks, or None where none fits."""
        chosen = self.choose()
        known = {len(chosen.forecast.plan.ranks): chosen} if chosen.fits else {}
        counts = sorted({*self._candidates.counts(), *known})
        return {
            count: known.get(count) or self._best([count], MAX_FORECAST_RANKS // 16)
            for count in counts
        }

    def _best(self, counts: list[int], budget: int) -> PlanChoice | None:
        """Returns the fastest plan that fits on any of these numbers of ranks, if there is one."""
        candidates, ample = self._candidates, self._contexts[0]
        options = [
            (groups, context, (ample / context) ** CONTEXT_WORTH)
            for count in counts
            for groups in candidates.groupings(count)
            for context in self._contexts_to_try(groups)
        ]
        scores, spent = dict[int, float](), 0
        bounds = [
            candidates.min_seconds(groups) / self._objective.concurrency * penalty
            for groups, _, penalty in options
        ]

        def score(n: int) -> float:
            groups, context, penalty = options[n]
            if (choice := self._fit(groups, context)).fits:
                scores[n] = choice.forecast.seconds(self._objective) * penalty
            return scores.get(n, np.inf)

        for n in np.argsort(bounds, kind="stable").tolist():
            is_over_budget = spent > budget * (1 if scores else 2)
            if is_over_budget or bounds[n] > min(scores.values(), default=1e9):
                break
            score(n)
            spent += sum(map(len, options[n][0]))
        if not scores:
            return None
        # Bounds flatter many ranks, so the budget may have run out before fewer were tried.
        best = min(scores, key=scores.__getitem__)
        kinds = [(len(groups), context) for groups, context, _ in options]
        for n in reversed(range(best)):
            if kinds[n] == kinds[best] and score(n) > TIE * min(scores.values()):
                break
        simplest = min(n for n in scores if scores[n] <= TIE * min(scores.values()))
        groups, context, _ = options[simplest]
        choice = self._with_context(self._fit(groups, context).forecast)
        # Stages are balanced for the context that they will really have.
        again = self._fit(groups, choice.context) if len(groups) > 1 else choice
        return again if again.fits else choice

    def _contexts_to_try(self, groups: Groups) -> list[int]:
        """Returns the two longest that may fit with the cache split the least, and the most."""
        sizes, spare, found = self._candidates.dcp_sizes(groups), self._candidates.spare, set[int]()
        for size in {sizes[0], sizes[-1]}:
            found.update([each for each in self._contexts if spare(groups, each, size) > 0][:2])
        return sorted(found, reverse=True)

    def _with_context(self, forecast: Forecast) -> PlanChoice:
        """Pairs a forecast with the context that was asked for, or else the longest that fits."""
        usual, longest = self.header.spec.default_context, forecast.longest_context
        if self.asked_tokens or longest >= usual:
            return PlanChoice(forecast, self.asked_tokens or usual)
        # A round number stays the same while free memory wavers.
        tokens = int(max(longest, self._contexts[-1]))
        spare_bits = max(tokens.bit_length() - 4, 0)
        return PlanChoice(forecast, max(tokens >> spare_bits << spare_bits, self._contexts[-1]))

    def _fit_cache(self, groups: Groups, context: int) -> PlanChoice:
        """Splits the KV cache over as few ranks as memory needs, or more if that is faster.

        It may be where the cache fits only by skewed shares, or where a long context was asked for.
        Only such a context is expected to fill, and so to be half full on average.
        """
        *fewer, most = self._candidates.dcp_sizes(groups)
        sizes = [size for size in fewer if self._candidates.spare(groups, context, size) > 0]
        depth, tried = (self._objective.context or 0) // 2, list[PlanChoice]()
        for size in *sizes, most:
            tried.append(self._fit_memory(groups, context, size))
            stages = tried[-1].forecast.plan.stages
            is_skewed = any(s.shares != tuple(self._candidates.shares[[*s.ranks]]) for s in stages)
            if tried[-1].fits and not (depth or is_skewed):
                break
        seconds = {
            n: each.forecast.seconds(self._objective, depth)
            for n, each in enumerate(tried)
            if each.fits
        }
        if not seconds:
            return min(tried, key=lambda choice: choice.shortfall)
        return tried[min(n for n in seconds if seconds[n] <= TIE * min(seconds.values()))]

    def _fit_memory(self, groups: Groups, context: int, dcp_size: int) -> PlanChoice:
        """Takes work from the pools that are over their memory, as long as others have room."""
        parallel, rank_pools, ranks = (
            self.parallel,
            self.cluster.rank_pools,
            len(self.cluster.ranks),
        )
        shares = wanted = self._candidates.shares * np.isin(range(ranks), np.concatenate(groups))
        limits, tried = np.full(ranks, np.inf), list[PlanChoice]()
        while True:
            states = self.workload.state_pool(context, self.header.spec.context)
            loads = self.cost_model.loads(context, self.workload.sequences, states)
            loads = loads.with_draft(self._draft_bytes)
            plan = lay_out(
                loads, groups, shares.tolist(), parallel.exact, parallel.experts, dcp_size
            )
            tried.append(PlanChoice(forecast := self._forecast(plan), context))
            over = forecast.shortfalls(context)
            used = self.cluster.by_pool(forecast.sharded_bytes(context))
            has_room = over[used > 0].sum() < 0
            if tried[-1].fits or parallel.shares or not has_room or len(tried) > MAX_REFITS:
                return min(tried, key=lambda choice: choice.shortfall)
            # Shares come in whole heads and blocks, so each try leaves a wider margin.
            scale = (1 - over / np.maximum(used, 1))[rank_pools].min(axis=0).clip(1e-3, 1e3)
            fitted = shares / shares.sum() * scale * (1 - 0.01 * len(tried) ** 2)
            limits = np.where(over[rank_pools].max(axis=0) > 0, np.minimum(limits, fitted), limits)
            shares = fill(wanted, np.minimum(limits, fitted) if len(tried) == 1 else limits)

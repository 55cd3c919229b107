"""A plan in words: what limits it, or why it does not fit and what would."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from spmd.io.header import AS_STORED
from spmd.parallel.config import ParallelConfig
from spmd.planner.search import MIN_CONTEXT, PlanChoice, Planner
from spmd.topology.cluster import Cluster, through_a_switch
from spmd.units import megabytes

SMALLER_QUANTS = ("q8_0", "q6", "q5", "q4", "q4_0", "q3", "q2")
MAX_NAMED = 8
MAX_HOSTS = 128  # that are worth suggesting


def bottleneck(choice: PlanChoice) -> str:
    """Returns a sentence on what limits the plan's decode speed."""
    forecast = choice.forecast
    cluster, plan = forecast.cluster, forecast.plan
    if not choice.fits:
        return f"Memory: {_shortfalls(choice)}."
    network = forecast.network_s / forecast.decode_s
    if network > 0.4:
        link = cluster.slowest_link(sorted({cluster.ranks[rank].host for rank in plan.ranks}))
        return (
            f"The network: sync is {network:.0%} of a token's time, over links of "
            f"{link.bytes_per_s / 1e6:.0f} MB/s and {link.latency * 1e6:.0f} us."
        )
    times = forecast.ranks.compute_s
    rank = int(times.argmax())
    rate = f"{cluster.ranks[rank].speeds.read_bytes_per_s / 1e9:.1f} GB/s"
    if len(plan.stages) > 1:
        return f"Memory bandwidth: stages take turns on a token, so one at a time reads, at {rate}."
    if times[rank] > 1.25 * times[plan.ranks].mean():
        ratio = times[rank] / times[plan.ranks].mean()
        host = cluster.hosts[cluster.ranks[rank].host]
        return f"Rank {rank} on {host.name}: it computes {ratio:.1f} times as long as the average."
    return f"Memory bandwidth: reading weights at {rate} is {1 - network:.0%} of a token's time."


def remarks(
    planner: Planner, choice: PlanChoice, numbers: Sequence[int] | None = None
) -> Iterator[str]:
    """Yields what may surprise a user about a plan. `numbers` maps its ranks to the job's."""
    forecast, spec = choice.forecast, planner.header.spec
    usual = spec.default_context
    if spec.safe_context and (planner.workload.context or 0) > usual:
        yield f"Answers beyond {usual} tokens are wrong if this model had a sliding window."
    elif spec.safe_context and not planner.workload.context:
        yield (
            f"Context held to {usual} tokens, since the model's source may have lost a sliding "
            f"window; if it has none, --context goes up to {spec.context}."
        )
    if not planner.asked_tokens and choice.context < usual:
        host = planner.cluster.pools[int(forecast.shortfalls(usual).argmax())].name
        yield f"Context cut from {usual} to {choice.context} tokens to fit {host}'s memory."
    idle = sorted(set(range(len(planner.cluster.ranks))) - set(forecast.plan.ranks))
    idle = [numbers[rank] for rank in idle] if numbers else idle
    if idle and planner.parallel.named_plan == "auto" and not planner.parallel.shares:
        who = (
            f"Rank {idle[0]} is"
            if len(idle) == 1
            else f"Ranks {_abbreviate(list(map(str, idle)))} are"
        )
        yield f"{who} left idle, since using more would be no faster; --plan tensor uses all."


def refusal(choice: PlanChoice, remedies: Iterable[str]) -> str:
    return f"the model does not fit: {_shortfalls(choice)}. {' '.join(remedies)}"


def remedies(planner: Planner, choice: PlanChoice) -> Iterator[str]:
    """Yields the changes that would make a refused model fit."""
    from spmd.io.outline import with_quant  # slow to import, and most starts fit

    header, cluster = planner.header, planner.cluster
    parallel, workload = planner.parallel, planner.workload
    free = replace(parallel, plan="auto", shares=None, stages=None)
    if free != parallel and Planner(planner.cost_model, cluster, free, workload).would_fit():
        yield "It would fit with --plan auto, and no --shares or --stages."
    if (planner.asked_tokens or 0) > MIN_CONTEXT:
        any_context = workload._replace(context=None, cache_tokens=None)
        shorter = Planner(planner.cost_model, cluster, parallel, any_context).choose()
        if shorter.fits:
            flag = "--cache-tokens" if workload.cache_tokens else "--context"
            yield f"It would fit with {flag} {shorter.context}."
    no_head = workload._replace(mtp="never")
    if workload.mtp == "always" and Planner(header, cluster, parallel, no_head).would_fit():
        yield "It would fit with --draft ngram."
    q8_cache = workload._replace(quantizes_cache=True)
    if not workload.quantizes_cache and Planner(header, cluster, parallel, q8_cache).would_fit():
        yield "It would fit with --cache-type q8."
    alone = workload._replace(sequences=1)
    if alone != workload and Planner(planner.cost_model, cluster, parallel, alone).would_fit():
        yield "It would fit with a smaller --batch."
    is_kept = AS_STORED in header.quant and header.is_quantized  # whatever --quant says
    for quant in SMALLER_QUANTS:
        smaller = with_quant(header.spec, quant)
        if Planner(smaller, cluster, parallel, workload).would_fit():
            flags = f"--quant {quant}{' and --calibrate' * (quant == 'q2')}"
            yield f"It would fit with {flags}{', from the unquantised model' * is_kept}."
            break
    if hosts := _hosts_needed(planner, free):
        yield f"It would fit on {hosts} such hosts, with a rank on each."
    most = choice.forecast.shortfalls(choice.context).max()
    yield f"It would fit with {megabytes(most + 1e6)} more free on each host that is short."


def _hosts_needed(planner: Planner, parallel: ParallelConfig) -> int | None:
    cluster, count = planner.cluster, len(planner.cluster.hosts)
    ranks = {rank.host: rank for rank in cluster.ranks}
    while (count := count + 1 + count // 6) <= MAX_HOSTS:
        picks = [n % len(cluster.hosts) for n in range(count)]
        grown = Cluster(
            [cluster.hosts[n] for n in picks],
            [ranks[n]._replace(host=place) for place, n in enumerate(picks)],
            through_a_switch([cluster.typical_links[n] for n in picks]),
        )
        if Planner(planner.cost_model, grown, parallel, planner.workload).would_fit():
            return count
    return None


def _shortfalls(choice: PlanChoice) -> str:
    pools, short = choice.forecast.cluster.pools, choice.forecast.shortfalls(choice.context)
    lines = [
        f"{pools[n].name} needs {megabytes(pools[n].memory + short[n])} and is "
        f"{megabytes(max(short[n], 1e6))} short"
        for n in np.flatnonzero(short > 0).tolist()
    ]
    return f"with a context of {choice.context}, {_abbreviate(lines)}"


def _abbreviate(items: list[str]) -> str:
    rest = f" and {len(items) - MAX_NAMED} more" if len(items) > MAX_NAMED else ""
    return ", ".join(items[:MAX_NAMED]) + rest

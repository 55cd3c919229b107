"""The Prometheus metrics of /metrics."""

import time
from collections import deque
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from spmd.engine.engine import Engine
from spmd.engine.request import Request
from spmd.executor.runner import RankReport

RATE_SECONDS = 5
LATENCY_BUCKETS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600
RANK_COUNTERS = {
    "compute_seconds": "Time spent computing.",
    "sync_seconds": "Time spent exchanging with other ranks, and waiting for them.",
    "sent_bytes": "Payload sent to other ranks.",
    "received_bytes": "Payload received from other ranks.",
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        self._ranks = engine.runner.ranks
        self._recent: deque[tuple[float, int]] = deque(maxlen=4096)  # (time, tokens before it)
        self._tokens = 0

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"spmd_{name}", help, labels, registry=registry)

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(f"spmd_{name}", help, labels, registry=registry)

        gauge("requests_waiting", "Sequences in the queue.").set_function(lambda: engine.waiting)
        gauge("requests_running", "Sequences in the batch.").set_function(lambda: engine.running)
        gauge("cache_use_ratio", "Share of the KV cache in use.").set_function(
            lambda: engine.cache_use
        )
        gauge("tokens_per_second", f"Generation rate over the last {RATE_SECONDS} s.").set_function(
            self._rate
        )
        self._generated = counter("generated_tokens", "Generated tokens.")
        self._prompt = counter("prompt_tokens", "Prompt tokens.")
        self._cached = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self._accepted_drafts = counter("guessed_tokens", "Draft tokens that were accepted.")
        self._time_to_first_token = Histogram(
            "spmd_time_to_first_token_seconds",
            "Time to the first token, including the wait in the queue.",
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        labels = "rank", "host", "device"
        self._rank_counters = [
            counter(f"rank_{name}", help, *labels) for name, help in RANK_COUNTERS.items()
        ]
        self._memory = gauge("rank_memory_bytes", "The rank's resident memory.", *labels)
        self._host_memory = gauge("rank_host_memory_bytes", "Its host's total memory.", *labels)

    def record_tokens(self, request: Request, tokens: int, arrived: float) -> None:
        """Counts the tokens that one step gave a request. All but one were accepted drafts."""
        now, self._tokens = time.perf_counter(), self._tokens + tokens
        self._generated.inc(tokens)
        self._accepted_drafts.inc(max(tokens - 1, 0))
        self._recent.append((now, self._tokens - tokens))
        if len(request.texts) == tokens:
            self._time_to_first_token.observe(now - arrived)
            self._prompt.inc(len(request.prompt))
            self._cached.inc(request.cached or 0)

    def record_ranks(self, reports: Sequence[RankReport]) -> None:
        for rank, (info, report) in enumerate(zip(self._ranks, reports, strict=True)):
            labels, cost = (rank, info.host, info.device), report.cost
            amounts = cost.compute_ms / 1e3, cost.sync_ms / 1e3, cost.sent_bytes, cost.recv_bytes
            for counter, amount in zip(self._rank_counters, amounts, strict=True):
                counter.labels(*labels).inc(max(amount, 0))
            self._memory.labels(*labels).set(report.rss_bytes)
            self._host_memory.labels(*labels).set(report.host_bytes)

    def _rate(self) -> float:
        now = time.perf_counter()
        recent = (each for each in self._recent.copy() if each[0] > now - RATE_SECONDS)
        since, before = next(recent, (0, self._tokens))
        return (self._tokens - before) / max(now - since, 0.5)

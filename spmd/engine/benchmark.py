"""Timing a loaded model on random tokens, as llama-bench and llama-batched-bench do."""

import statistics
import time
from typing import NamedTuple

import numpy as np

from spmd.config import SamplingSettings
from spmd.engine.engine import Engine
from spmd.engine.request import Request
from spmd.errors import UserError
from spmd.executor.worker import Cost
from spmd.kernels.backend import PAGE
from spmd.parallel.plan import STEP_ROWS


class Speed(NamedTuple):
    prefill_tok_s: float
    decode_tok_s: float  # of all sequences together
    ranks: list[Cost]  # per decoded token


def cache_needed(prefill: int, decode: int, depth: int, sequences: int) -> int:
    """Returns the tokens of cache for a run. Sequences decode while later ones still prefill."""
    return sequences * (depth + decode + sequences * depth // STEP_ROWS + 3 * PAGE) + prefill


def measure(engine: Engine, prefill: int, decode: int, depth: int, repeats: int) -> Speed:
    """Returns the median of `repeats` runs, after a warm-up. Both tests start `depth` tokens in."""
    runner, rng = engine.runner, np.random.default_rng(0)
    sequences, needed = runner.sequences, depth + max(prefill, decode + 1) + 1
    if needed > runner.context:
        raise UserError(f"this test needs {needed} tokens, but the context is {runner.context}")

    def random_tokens(count: int) -> list[int]:
        tokens: list[int] = rng.integers(engine.prompts.tokenizer.size, size=count).tolist()
        return tokens

    def step(requests: list[Request]) -> int:
        """Returns how many tokens it gave."""
        tokens = sum(map(len, engine.step().values()))
        for request in requests:
            if request.error:
                raise UserError(request.error)
        return tokens

    def prefill_rate(prompt: list[int]) -> float:
        request = engine.add(prompt, SamplingSettings(temperature=0, max_tokens=1))
        while not request.completion:
            step([request])
        return request.completion.prefill_tok_s

    def decode_rate() -> tuple[float, list[Cost]]:
        endless = SamplingSettings(temperature=0, ignore_eos=True)
        requests = [engine.add(prefix + random_tokens(1), endless) for prefix in prefixes]
        while any(len(each.tokens) == len(each.prompt) for each in requests):
            step(requests)
        runner.report()
        started, tokens = time.perf_counter(), 0
        while tokens < decode * sequences and engine.is_busy:
            tokens += step(requests)
        rate = tokens / (time.perf_counter() - started)
        for request in requests:
            engine.cancel(request)
        return rate, [report.cost.per(tokens) for report in runner.report()]

    # The prefix cache keeps these between runs.
    prefixes = [random_tokens(depth) for _ in range(sequences)]
    prefill_rate(prefixes[0] + random_tokens(min(prefill, 32)))
    prefills = [prefill_rate(prefixes[0] + random_tokens(prefill)) for _ in range(repeats)]
    rate, costs = sorted(decode_rate() for _ in range(repeats))[repeats // 2]
    return Speed(statistics.median(prefills), rate, costs)

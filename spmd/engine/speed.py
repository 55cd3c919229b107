"""Timing a loaded model on random tokens, as llama-bench does."""

import statistics
import time
from typing import NamedTuple

import numpy as np

from spmd.engine.runner import Runner
from spmd.engine.sampling import Draw, Sampler
from spmd.engine.sequence import CachedSequence
from spmd.engine.worker import Cost
from spmd.io.errors import UserError


class Speed(NamedTuple):
    prefill_tok_s: float
    decode_tok_s: float
    ranks: list[Cost]  # per decoded token


def measure(runner: Runner, prefill: int, decode: int, depth: int, repeats: int) -> Speed:
    """The median of `repeats` runs, after a warm-up. Both tests start `depth` tokens in."""
    if (needed := depth + max(prefill, decode)) > runner.context:
        raise UserError(f"this test needs {needed} tokens, but the context is {runner.context}")
    tokens = (
        np.random.default_rng(0).integers(runner.manifest.spec.vocabulary, size=needed).tolist()
    )
    sequence = CachedSequence(runner)
    greedy = [Draw(Sampler(0), 0, runner.manifest.spec.vocabulary)]
    sequence.extend(tokens[: depth + min(prefill, 32)], greedy)

    def rate(count: int, at_once: int) -> float:
        del sequence.tokens[depth:]
        started = time.perf_counter()
        for start in range(depth, depth + count, at_once):
            sequence.extend(tokens[start : start + at_once], greedy)
        return count / (time.perf_counter() - started)

    prefill_rate = statistics.median(rate(prefill, prefill) for _ in range(repeats))
    runner.report()
    decode_rate = statistics.median(rate(decode, 1) for _ in range(repeats))
    return Speed(prefill_rate, decode_rate, [report.mean_step for report in runner.report()])

"""Perplexity: how well the model, as quantised and split, predicts a text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from spmd.errors import UserError
from spmd.executor.runner import Runner
from spmd.executor.sequence import CachedSequence
from spmd.sampling.logits_requests import NllRequest


class Score(NamedTuple):
    perplexity: float
    tokens: int  # that were scored
    second_half_perplexity: float | None  # over the positions that llama-perplexity scores


def score(runner: Runner, tokens: Sequence[int], window: int, max_windows: int | None) -> Score:
    """Scores whole windows, each from an empty cache, and every token but a window's first."""
    if window < 2:
        raise UserError("--context must be at least 2, since a window's first token is not scored")
    starts = range(0, len(tokens) - window + 1, window)[:max_windows]
    if not starts:
        raise UserError(f"the text has {len(tokens)} tokens, less than one --context of {window}")
    totals = np.zeros(window - 1)  # by position
    for start in tqdm(starts, desc="Scoring", unit="window", delay=0.5):
        requests = list(map(NllRequest, tokens[start + 1 : start + window]))
        totals += CachedSequence(runner).extend(tokens[start : start + window - 1], requests)
    means = totals / len(starts)
    second_half = float(np.exp(means[window // 2 :].mean())) if window > 2 else None
    return Score(float(np.exp(means.mean())), len(starts) * len(means), second_half)

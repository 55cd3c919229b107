"""Perplexity: how well the model, as quantised and split, predicts a text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from spmd.engine.runner import Runner
from spmd.engine.sequence import CachedSequence
from spmd.io.errors import UserError
from spmd.kernels.formats import Floats


class Score(NamedTuple):
    perplexity: float
    tokens: int  # that were scored


def score(runner: Runner, tokens: Sequence[int], window: int, most_windows: int | None) -> Score:
    """Whole windows, each from a fresh start. Every token but a window's first is scored."""
    if window < 2:
        raise UserError("--context must be at least 2, since a window's first token is not scored")
    starts = range(0, len(tokens) - window + 1, window)[:most_windows]
    if not starts:
        raise UserError(f"the text has {len(tokens)} tokens, less than one --context of {window}")
    total, scored = 0.0, 0
    for start in (progress := tqdm(starts, desc="Scoring", unit="window", delay=0.5)):
        inputs, targets = tokens[start : start + window - 1], tokens[start + 1 : start + window]
        for logits in CachedSequence(runner).steps(inputs, every_row=True):
            total += sum(map(_surprise, logits, targets))
            targets, scored = targets[len(logits) :], scored + len(logits)
        progress.set_postfix(perplexity=np.exp(total / scored), refresh=False)
    return Score(float(np.exp(total / scored)), scored)


def _surprise(logits: Floats, token: int) -> float:
    peak = logits.max()
    return float(np.log(np.exp(logits - peak).sum())) + float(peak - logits[token])

"""Perplexity: how well the model, as quantised and split, predicts a text."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from spmd.errors import UserError
from spmd.executor.runner import Runner
from spmd.executor.sequence import CachedSequence
from spmd.sampling.logits_requests import NllRequest

Windows = list[Sequence[int]]


class Score(NamedTuple):
    perplexity: float
    tokens: int  # that were scored
    second_half_perplexity: float | None  # over the positions that llama-perplexity scores

    @classmethod
    def of(cls, nlls: NDArray[np.float64]) -> "Score":
        """From the negative log-likelihoods, as [windows, positions]."""
        second_half = nlls[:, (nlls.shape[1] + 1) // 2 :]
        late = float(np.exp(second_half.mean())) if second_half.size else None
        return cls(float(np.exp(nlls.mean())), nlls.size, late)


def cut_windows(tokens: Sequence[int], window: int, max_windows: int | None) -> Windows:
    if window < 2:
        raise UserError("--context must be at least 2, since a window's first token is not scored")
    starts = range(0, len(tokens) - window + 1, window)[:max_windows]
    if not starts:
        raise UserError(f"the text has {len(tokens)} tokens, less than one --context of {window}")
    return [tokens[start : start + window] for start in starts]


def with_progress(windows: Windows, label: str = "Scoring") -> Iterable[Sequence[int]]:
    return tqdm(windows, desc=label, unit="window", delay=0.5)


def score(runner: Runner, windows: Windows) -> Score:
    """Scores each window from an empty cache, and every token but a window's first."""
    nlls = [
        CachedSequence(runner).extend(window[:-1], list(map(NllRequest, window[1:])))
        for window in with_progress(windows)
    ]
    return Score.of(np.array(nlls))

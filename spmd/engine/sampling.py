"""Choosing a token by Gumbel-max, with noise keyed by seed, position and token id.

A token's noise does not depend on which other tokens are in the running, so the choice is the
same however the vocabulary is filtered or split.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.engine.questions import Candidates, Ids, Scales, best_of
from spmd.kernels.formats import Floats

NOISE_SPAN = 20.0  # so a token that is further behind can never win


@dataclass(frozen=True)
class Sampler:
    """Filters apply in transformers' order: temperature, top-k, top-p, min-p."""

    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-6


class Draw(NamedTuple):
    """The question of which token comes next."""

    sampler: Sampler
    position: int
    tokens: int  # ids from here on have no text

    @property
    def weighs(self) -> bool:
        return self.sampler.top_p < 1 and not self.sampler.top_k and not self.sampler.is_greedy

    def shortlist(self, logits: Floats, first_id: int) -> Candidates:
        sampler, logits = self.sampler, logits[: max(self.tokens - first_id, 0)]
        best = best_of(logits, first_id)
        if sampler.is_greedy or not np.isfinite(best.logits).any():
            return best
        if sampler.top_k:
            places = _top(logits, sampler.top_k)
            return Candidates(places + first_id, logits[places])
        places = np.flatnonzero(logits >= best.logits[0] - NOISE_SPAN * sampler.temperature)
        return self._contenders(Candidates(places + first_id, logits[places]))

    def scales(self, candidates: Candidates) -> Scales | None:
        contenders = self._contenders(candidates)
        return (
            Scales(contenders.logits, self.sampler.temperature) if len(contenders.ids) > 1 else None
        )

    def answer(self, candidates: Candidates, masses: NDArray[np.int64] | None) -> int:
        sampler = self.sampler
        if sampler.is_greedy:
            return int(candidates.ids[candidates.logits.argmax()])
        if sampler.top_k:
            candidates = candidates.keep(_top(candidates.logits, sampler.top_k))
        ids, logits = self._contenders(candidates)
        if sampler.top_k and sampler.top_p < 1:
            masses = Scales(logits, sampler.temperature).weigh(candidates.logits)
        passes = np.exp((logits - np.float64(logits[0])) / sampler.temperature) >= sampler.min_p
        if masses is not None:
            passes &= masses[:-1] < sampler.top_p * masses[-1]
        return int(ids[passes][-1])

    def _contenders(self, candidates: Candidates) -> Candidates:
        """Those that outdraw every likelier token, likeliest first. They are very few.

        Filters cut off the least likely tokens, so the winner is the last of these that passes.
        """
        ids, logits = candidates
        noise = gumbel_noise(self.sampler.seed, self.position, ids)
        draws = logits / np.float64(self.sampler.temperature) + noise
        found, left = [], np.arange(len(ids))
        while len(left):
            found.append(left[draws[left].argmax()])
            left = left[logits[left] > logits[found[-1]]]
        return candidates.keep(np.array(found[::-1]))


def _top(logits: Floats, count: int) -> Ids:
    """Where the `count` largest are, and any that tie with the last of them."""
    least = np.partition(logits, -count)[-count] if count < len(logits) else -np.inf
    return np.flatnonzero(logits >= least)


def gumbel_noise(seed: int, position: int, ids: Ids) -> Floats:
    key = _mix(_mix(np.array([seed % 2**64], np.uint64)) + np.uint64(position))
    bits = _mix(ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + key) >> np.uint64(41)
    uniform = (bits.astype(np.float32) + np.float32(0.5)) * np.float32(2**-23)
    return -np.log(-np.log(uniform))


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))

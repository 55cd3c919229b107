"""Choosing a token by Gumbel-max, with noise keyed by seed, position and token id.

A token's noise does not depend on which other tokens are in the running, so the choice is the
same however the vocabulary is filtered or split.
"""

import struct
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import MAX_TOP_K, Candidates, TopKFilter
from spmd.kernels.formats import Floats
from spmd.kernels.noise import gumbel_noise
from spmd.sampling.logits_requests import Ids, LogitsRequest, Scales, best_of, log_total

NOISE_SPAN = 20.0  # so a token that is further behind can never win
TOP_ENTRY = struct.Struct("<id")  # a token's id and its log-probability


@dataclass(frozen=True)
class SamplingParams:
    """Filters apply in transformers' order: temperature, top-k, top-p, min-p."""

    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-6


class Adjustments(NamedTuple):
    """Penalties, biases and a grammar's mask, which come before all else."""

    repeated: bytes  # int32 ids; one that is there twice counts once
    divisor: float
    shifted: bytes  # int32 ids
    shifts: bytes  # f32
    allowed: bytes | None = None  # a bit for each token, compressed

    def apply(self, logits: Floats, first_id: int) -> None:
        repeated, shifted = (
            np.frombuffer(ids, np.int32) - first_id for ids in (self.repeated, self.shifted)
        )
        repeated = repeated[(repeated >= 0) & (repeated < len(logits))]
        logits[repeated] *= np.where(logits[repeated] > 0, 1 / self.divisor, self.divisor)
        is_held = (shifted >= 0) & (shifted < len(logits))
        np.add.at(logits, shifted[is_held], np.frombuffer(self.shifts, np.float32)[is_held])
        if self.allowed:
            mask = np.frombuffer(zlib.decompress(self.allowed), np.uint8)
            logits[np.unpackbits(mask, bitorder="little")[first_id:][: len(logits)] == 0] = -np.inf


class Sample(NamedTuple):
    token: int
    logprob: float | None = None
    top: bytes = b""  # packed, since a reply may hold a million of them

    @property
    def likeliest(self) -> list[tuple[int, float]]:
        return list(TOP_ENTRY.iter_unpack(self.top))


class SampleRequest(LogitsRequest, frozen=True):
    """The question of which token comes next."""

    sampler: SamplingParams
    position: int
    tokens: int  # ids from here on have no text
    adjustments: Adjustments | None = None
    logprobs: int | None = None

    @property
    def weighs(self) -> bool:
        return self._has_open_nucleus or self.logprobs is not None

    @property
    def _has_open_nucleus(self) -> bool:
        """Whether top-p depends on tokens that are not shortlisted."""
        return self.sampler.top_p < 1 and not self.sampler.top_k and not self.sampler.is_greedy

    def top_k_filter(self, first_id: int) -> TopKFilter | None:
        sampler, ids = self.sampler, (first_id, self.tokens)
        if self.adjustments or self.weighs:
            return None
        if sampler.is_greedy or 0 < sampler.top_k <= MAX_TOP_K:
            return TopKFilter(*ids, 1 if sampler.is_greedy else sampler.top_k, 0.0, 0, 0)
        if sampler.top_k or sampler.min_p:
            return None
        return TopKFilter(*ids, 1, sampler.temperature, sampler.seed, self.position)

    def shortlist(self, logits: Floats, first_id: int) -> Candidates:
        """It changes `logits` to what is sampled from."""
        sampler, with_text = self.sampler, max(self.tokens - first_id, 0)
        logits[with_text:], logits = -np.inf, logits[:with_text]
        if self.adjustments:
            self.adjustments.apply(logits, first_id)
        places, best = best_of(logits, 0)
        if not np.isfinite(best).any():
            return Candidates(places + first_id, best)
        if sampler.top_k and not sampler.is_greedy:
            places = _top(logits, sampler.top_k)
        elif not sampler.is_greedy:
            near = np.flatnonzero(logits >= best[0] - NOISE_SPAN * sampler.temperature)
            running = logits if len(near) == len(logits) else logits[near]
            near += first_id
            places = self._contenders(Candidates(near, running)).ids - first_id
        if self.logprobs:
            places = np.union1d(places, _top(logits, self.logprobs))
        return Candidates(places + first_id, logits[places])

    def scales(self, candidates: Candidates) -> Scales | None:
        marks = candidates.logits.max(keepdims=True)
        if self._has_open_nucleus:
            marks = self._contenders(candidates).logits
        temperatures = [self.sampler.temperature] * (len(marks) > 1)
        temperatures += [1.0] * (self.logprobs is not None)
        return Scales(marks.tolist(), tuple(temperatures)) if temperatures else None

    def answer(self, candidates: Candidates, masses: NDArray[np.int64] | None) -> Sample:
        token = self._choose(candidates, masses)
        if self.logprobs is None or masses is None:
            return Sample(token)
        logprobs = candidates.logits.astype(float) - log_total(candidates, masses[-1, -1])
        top = np.lexsort((candidates.ids, -logprobs))[: self.logprobs]
        top = top[np.isfinite(logprobs[top])]
        packed = b"".join(map(TOP_ENTRY.pack, candidates.ids[top].tolist(), logprobs[top].tolist()))
        return Sample(token, float(logprobs[candidates.ids == token][0]), packed)

    def _choose(self, candidates: Candidates, masses: NDArray[np.int64] | None) -> int:
        sampler = self.sampler
        if sampler.is_greedy:
            return int(candidates.ids[candidates.logits.argmax()])
        if sampler.top_k:
            candidates = candidates.keep(_top(candidates.logits, sampler.top_k))
        ids, logits = self._contenders(candidates)
        passes = np.exp((logits - np.float64(logits[0])) / sampler.temperature) >= sampler.min_p
        if sampler.top_p < 1 and len(ids) > 1:
            if sampler.top_k:
                masses = Scales(logits.tolist(), (sampler.temperature,)).weigh(candidates.logits)
            assert masses is not None
            passes &= masses[0, :-1] < sampler.top_p * masses[0, -1]
        return int(ids[passes][-1])

    def _contenders(self, candidates: Candidates) -> Candidates:
        """Those that outdraw every likelier token, likeliest first. They are very few.

        Filters cut off the least likely tokens, so the winner is the last of these that passes.
        """
        ids, logits = candidates
        draws = gumbel_noise(self.sampler.seed, self.position, ids)
        draws *= np.float32(self.sampler.temperature)
        draws += logits
        found = [draws.argmax()]
        left = np.flatnonzero(logits > logits[found[0]])
        while len(left):
            found.append(left[draws[left].argmax()])
            left = left[logits[left] > logits[found[-1]]]
        return candidates.keep(np.array(found[::-1]))


def _top(logits: Floats, count: int) -> Ids:
    """Where the `count` largest are, and any that tie with the last. None is impossible."""
    least = np.partition(logits, -count)[-count] if count < len(logits) else -np.inf
    return np.flatnonzero(logits >= least if least > -np.inf else logits > least)

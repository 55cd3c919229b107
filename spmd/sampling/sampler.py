"""Sampling a token from logits that are split over ranks, by the Gumbel-max trick.

Give each token the score `logit + temperature * noise`, with Gumbel noise. The token with the best
score is then an exact sample from softmax(logits / temperature). That needs no normalisation and no
sort, so each rank can find the best score in its own slice, and the best of those wins. The noise
is a hash of the seed, the position and the token's id, so the winner is the same for any split.

Top-k, top-p and min-p each remove the tokens below some logit, and the sample is the best score
among the rest. A rank does not know that cutoff, since it depends on the other slices. So it sends
every token that would win for some cutoff: those that outscore all more likely tokens. Of n tokens,
about ln(n) do, or fewer. (With top-k, it sends its k largest logits.) The sampling rank merges
these lists, finds the cutoff, and takes the best score above it.

logits_requests.py describes the messages, and how top-p gets its sums over the whole row.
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
from spmd.sampling.logits_requests import (
    Ids,
    LogitsRequest,
    MassQuery,
    argmax_candidate,
    log_sum_exp,
)

NOISE_SPAN = 20.0  # the noise's range: a token more temperatures than this behind cannot win
TOP_LOGPROB = struct.Struct("<id")  # a token's id and its log-probability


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
    """Penalties, biases and a grammar's mask. They apply before temperature and filters."""

    repeated_ids: bytes  # int32; an id that occurs twice is penalised once
    repetition_penalty: float
    biased_ids: bytes  # int32; an id that occurs twice gets both biases
    biases: bytes  # f32: logit_bias, and the presence and frequency penalties
    allowed: bytes | None = None  # a grammar's mask: a bit for each token, compressed with zlib

    def apply(self, logits: Floats, first_id: int) -> None:
        """Changes one rank's slice of the logits in place."""
        repeated = np.frombuffer(self.repeated_ids, np.int32) - first_id
        repeated = repeated[(repeated >= 0) & (repeated < len(logits))]
        penalty = self.repetition_penalty
        logits[repeated] *= np.where(logits[repeated] > 0, 1 / penalty, penalty)
        biased = np.frombuffer(self.biased_ids, np.int32) - first_id
        is_local = (biased >= 0) & (biased < len(logits))
        np.add.at(logits, biased[is_local], np.frombuffer(self.biases, np.float32)[is_local])
        if self.allowed:
            mask = np.frombuffer(zlib.decompress(self.allowed), np.uint8)
            is_allowed = np.unpackbits(mask, bitorder="little")[first_id : first_id + len(logits)]
            logits[is_allowed == 0] = -np.inf


class Sample(NamedTuple):
    token: int
    logprob: float | None = None
    top: bytes = b""  # the top logprobs, packed since a response may hold a million

    @property
    def top_logprobs(self) -> list[tuple[int, float]]:
        """The top logprobs as (token id, logprob), most likely first."""
        return list(TOP_LOGPROB.iter_unpack(self.top))


class SampleRequest(LogitsRequest, frozen=True):
    """A request for the next token, and optionally for logprobs."""

    params: SamplingParams
    position: int
    vocab_size: int  # the tokenizer's; higher ids are padding, and are never sampled
    adjustments: Adjustments | None = None
    logprobs: int | None = None

    @property
    def needs_masses(self) -> bool:
        return self._top_p_needs_masses or self.logprobs is not None

    @property
    def _top_p_needs_masses(self) -> bool:
        """Whether top-p needs sums over the whole row. After top-k, the candidates suffice."""
        return self.params.top_p < 1 and not self.params.top_k and not self.params.is_greedy

    def top_k_filter(self, first_id: int) -> TopKFilter | None:
        params, ids = self.params, (first_id, self.vocab_size)
        if self.adjustments or self.needs_masses:
            return None
        if params.is_greedy or 0 < params.top_k <= MAX_TOP_K:
            return TopKFilter(*ids, 1 if params.is_greedy else params.top_k, 0.0, 0, 0)
        if params.top_k or params.min_p:
            return None
        return TopKFilter(*ids, 1, params.temperature, params.seed, self.position)

    def shortlist(self, logits: Floats, first_id: int) -> Candidates:
        """Returns this slice's candidates. It also adjusts `logits` in place, for the masses."""
        params, valid = self.params, max(self.vocab_size - first_id, 0)
        logits[valid:] = -np.inf
        logits = logits[:valid]
        if self.adjustments:
            self.adjustments.apply(logits, first_id)
        indices, best = argmax_candidate(logits, 0)
        if not np.isfinite(best).any():
            return Candidates(indices + first_id, best)
        if params.top_k and not params.is_greedy:
            indices = top_k_indices(logits, params.top_k)
        elif not params.is_greedy:
            near = np.flatnonzero(logits >= best[0] - NOISE_SPAN * params.temperature)
            near_logits = logits if len(near) == len(logits) else logits[near]
            near += first_id
            indices = self._possible_winners(Candidates(near, near_logits)).ids - first_id
        if self.logprobs:
            indices = np.union1d(indices, top_k_indices(logits, self.logprobs))
        return Candidates(indices + first_id, logits[indices])

    def mass_query(self, candidates: Candidates) -> MassQuery | None:
        thresholds = candidates.logits.max(keepdims=True)
        if self._top_p_needs_masses:
            thresholds = self._possible_winners(candidates).logits
        temperatures = []
        if len(thresholds) > 1:  # a single possible winner passes any top-p
            temperatures.append(self.params.temperature)
        if self.logprobs is not None:
            temperatures.append(1.0)
        return MassQuery(thresholds.tolist(), tuple(temperatures)) if temperatures else None

    def result(self, candidates: Candidates, masses: NDArray[np.int64] | None) -> Sample:
        token = self._choose(candidates, masses)
        if self.logprobs is None or masses is None:
            return Sample(token)
        logprobs = candidates.logits.astype(float) - log_sum_exp(candidates, masses[-1, -1])
        top = np.lexsort((candidates.ids, -logprobs))[: self.logprobs]
        top = top[np.isfinite(logprobs[top])]
        packed = b"".join(
            map(TOP_LOGPROB.pack, candidates.ids[top].tolist(), logprobs[top].tolist())
        )
        return Sample(token, float(logprobs[candidates.ids == token][0]), packed)

    def _choose(self, candidates: Candidates, masses: NDArray[np.int64] | None) -> int:
        params = self.params
        if params.is_greedy:
            return int(candidates.ids[candidates.logits.argmax()])
        if params.top_k:
            candidates = candidates.keep(top_k_indices(candidates.logits, params.top_k))
        ids, logits = self._possible_winners(candidates)
        relative_probs = np.exp((logits - np.float64(logits[0])) / params.temperature)
        passes = relative_probs >= params.min_p
        if params.top_p < 1 and len(ids) > 1:
            if params.top_k:
                query = MassQuery(logits.tolist(), (params.temperature,))
                masses = query.masses(candidates.logits)  # top-p counts only the top k
            assert masses is not None
            mass_above, total = masses[0, :-1], masses[0, -1]
            passes &= mass_above < params.top_p * total
        return int(ids[passes][-1])

    def _possible_winners(self, candidates: Candidates) -> Candidates:
        """Returns the tokens that outscore every more likely token, most likely first.

        Their scores rise along the list, so the sample is the last one that passes the filters.
        """
        ids, logits = candidates
        scores = gumbel_noise(self.params.seed, self.position, ids)
        scores *= np.float32(self.params.temperature)
        scores += logits
        winners = [scores.argmax()]
        likelier = np.flatnonzero(logits > logits[winners[0]])
        while len(likelier):
            winners.append(likelier[scores[likelier].argmax()])
            likelier = likelier[logits[likelier] > logits[winners[-1]]]
        return candidates.keep(np.array(winners[::-1]))


class PromptTokenRequest(SampleRequest, frozen=True):
    """A request for the logprobs of a token that is given, as if it had been sampled."""

    token: int = 0

    @classmethod
    def of(cls, token: int, vocab_size: int, top: int) -> "PromptTokenRequest":
        return cls(SamplingParams(temperature=0), 0, max(vocab_size, token + 1), None, top, token)

    def shortlist(self, logits: Floats, first_id: int) -> Candidates:
        ids = super().shortlist(logits, first_id).ids
        if 0 <= self.token - first_id < len(logits):
            ids = np.union1d(ids, [self.token])
        return Candidates(ids, logits[ids - first_id])

    def _choose(self, candidates: Candidates, masses: NDArray[np.int64] | None) -> int:
        return self.token


def top_k_indices(logits: Floats, count: int) -> Ids:
    """Returns the indices of the `count` largest logits and any ties, without those of -inf."""
    kth = np.partition(logits, -count)[-count] if count < len(logits) else -np.inf
    return np.flatnonzero(logits >= kth if kth > -np.inf else logits > kth)

"""What the engine can request from a row of logits: a sample, an NLL, or the row itself.

The LM head is split by vocabulary, so each rank holds one slice of the row. Gathering the whole
row would cost 600 kB a token with a vocabulary of 150,000, so a request takes these steps:

1. `shortlist`: each rank picks the few tokens of its slice that can affect the result, and sends
   their ids and logits to the sampling rank.
2. `mass_query`: top-p, logprobs and the NLL also need sums over the whole softmax. The sampling
   rank says which sums, each rank computes them over its slice, and the parts are added.
3. `result`: the sampling rank computes the result from the candidates and the sums.

A token's mass is its unnormalised probability, exp((logit - max) / temperature), in fixed point.
Integer sums are exact, so no result depends on how the row is split.
"""

from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from spmd.kernels.backend import Candidates, TopKFilter
from spmd.kernels.formats import Floats

Ids = NDArray[np.intp]
PEAK_MASS = 2.0**40  # the mass of the most likely token
MAX_LOGIT_GAP = 28.0  # this far below the maximum, at temperature 1, a mass rounds to zero
NOT_FINITE = "the model gave logits that are not finite; its activations overflow on this input"


class MassQuery(NamedTuple):
    """The sums over the softmax that a request needs from every rank."""

    thresholds: list[float]  # logits, the first of which is the largest of the whole row
    temperatures: tuple[float, ...]

    def masses(self, logits: Floats) -> NDArray[np.int64]:
        """Returns a row for each temperature: the mass above each threshold, then the total."""
        peak, *others = np.array(self.thresholds, np.float32)
        sums = []
        for temperature in self.temperatures:
            near = logits[logits >= peak - MAX_LOGIT_GAP * temperature]
            relative = np.exp((near - peak) / np.float32(temperature))
            masses = (relative * np.float32(PEAK_MASS)).astype(np.int64)
            above = [masses[np.flatnonzero(near > threshold)].sum() for threshold in others]
            sums.append([0, *above, masses.sum()])  # nothing lies above the peak
        return np.array(sums)


class LogitsRequest(Struct, frozen=True, array_like=True, tag=True):
    @property
    def needs_masses(self) -> bool:
        """Whether `mass_query` may return a query. Every rank can tell without a message."""
        return False

    def top_k_filter(self, first_id: int) -> TopKFilter | None:
        """Returns a filter that makes the shortlist on the device, or None if none can."""
        return None

    def shortlist(self, logits: Floats, first_id: int) -> Candidates:
        """Returns the candidates from one rank's slice, whose first token is `first_id`."""
        raise NotImplementedError

    def mass_query(self, candidates: Candidates) -> MassQuery | None:
        """Returns the sums that are needed, given all ranks' candidates."""
        return None

    def result(self, candidates: Candidates, masses: NDArray[np.int64] | None) -> Any:
        """Returns the result, from all ranks' candidates and their summed masses."""
        raise NotImplementedError


class NllRequest(LogitsRequest, frozen=True):
    """The negative log-likelihood of one token."""

    token: int

    @property
    def needs_masses(self) -> bool:
        return True

    def shortlist(self, logits: Floats, first_id: int) -> Candidates:
        indices = argmax_candidate(logits, 0).ids
        if 0 <= self.token - first_id < len(logits):
            indices = np.append(indices, self.token - first_id)
        return Candidates(indices + first_id, logits[indices])

    def mass_query(self, candidates: Candidates) -> MassQuery:
        return MassQuery([float(candidates.logits.max())], (1.0,))

    def result(self, candidates: Candidates, masses: NDArray[np.int64] | None) -> float:
        assert masses is not None
        logit = float(candidates.logits[candidates.ids == self.token][0])
        return log_sum_exp(candidates, masses[0, -1]) - logit


class AllLogits(LogitsRequest, frozen=True):
    """The whole row, as bytes of f32."""

    def shortlist(self, logits: Floats, first_id: int) -> Candidates:
        return Candidates(np.arange(0), logits)

    def result(self, candidates: Candidates, masses: NDArray[np.int64] | None) -> bytes:
        return candidates.logits.tobytes()


def log_sum_exp(candidates: Candidates, mass: int) -> float:
    """Returns the log of the softmax's denominator, given the total mass at temperature 1."""
    return float(np.log(mass / PEAK_MASS)) + float(candidates.logits.max())


def argmax_candidate(logits: Floats, first_id: int) -> Candidates:
    """Returns the largest logit, or a NaN if there is one. An empty slice gives no candidate."""
    indices = logits.argmax(0, keepdims=True) if len(logits) else np.arange(0)
    return Candidates(indices + first_id, logits[indices])

"""What can be asked of a row of logits that is split over ranks.

Each rank shortlists a few candidates from its part. Some questions then need the probability
above certain logits, which each rank weighs too. No answer depends on how the row is split.
"""

from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from spmd.kernels.backend import Candidates, TopKFilter
from spmd.kernels.formats import Floats

Ids = NDArray[np.intp]
PEAK_MASS = 2.0**40  # masses are integers, so their sum does not depend on its order
WEIGHTLESS = 28.0  # this far below the peak, a mass rounds to zero
NOT_FINITE = "the model gave logits that are not finite; its activations overflow on this input"


class Scales(NamedTuple):
    marks: list[float]  # logits, the first of which is the largest of the whole row
    temperatures: tuple[float, ...]

    def weigh(self, logits: Floats) -> NDArray[np.int64]:
        """At each temperature: the mass above each mark, and then the mass of all."""
        found, (peak, *others) = [], np.array(self.marks, np.float32)
        for temperature in self.temperatures:
            near = logits[logits >= peak - WEIGHTLESS * temperature]
            chances = np.exp((near - peak) / np.float32(temperature))
            masses = (chances * np.float32(PEAK_MASS)).astype(np.int64)
            found.append(
                [0, *(masses[np.flatnonzero(near > m)].sum() for m in others), masses.sum()]
            )
        return np.array(found)


class LogitsRequest(Struct, frozen=True, array_like=True, tag=True):
    @property
    def weighs(self) -> bool:
        """Whether it may need the ranks to weigh their logits."""
        return False

    def top_k_filter(self, first_id: int) -> TopKFilter | None:
        """How a device can make the shortlist, unless that takes the whole row."""
        return None

    def shortlist(self, logits: Floats, first_id: int) -> Candidates:
        raise NotImplementedError

    def scales(self, candidates: Candidates) -> Scales | None:
        return None

    def answer(self, candidates: Candidates, masses: NDArray[np.int64] | None) -> Any:
        raise NotImplementedError


class NllRequest(LogitsRequest, frozen=True):
    """Minus the log-probability of a token."""

    token: int

    @property
    def weighs(self) -> bool:
        return True

    def shortlist(self, logits: Floats, first_id: int) -> Candidates:
        places = best_of(logits, 0).ids
        if 0 <= self.token - first_id < len(logits):
            places = np.append(places, self.token - first_id)
        return Candidates(places + first_id, logits[places])

    def scales(self, candidates: Candidates) -> Scales:
        return Scales([float(candidates.logits.max())], (1.0,))

    def answer(self, candidates: Candidates, masses: NDArray[np.int64] | None) -> float:
        assert masses is not None
        own = float(candidates.logits[candidates.ids == self.token][0])
        return log_total(candidates, masses[0, -1]) - own


class AllLogits(LogitsRequest, frozen=True):
    """The whole row, as bytes of f32."""

    def shortlist(self, logits: Floats, first_id: int) -> Candidates:
        return Candidates(np.arange(0), logits)

    def answer(self, candidates: Candidates, masses: NDArray[np.int64] | None) -> bytes:
        return candidates.logits.tobytes()


def log_total(candidates: Candidates, mass: int) -> float:
    """What turns logits into log-probabilities, from the mass of all at a temperature of 1."""
    return float(np.log(mass / PEAK_MASS)) + float(candidates.logits.max())


def best_of(logits: Floats, first_id: int) -> Candidates:
    """The largest, or a NaN if there is one. A rank with no vocabulary has none."""
    places = logits.argmax(0, keepdims=True) if len(logits) else np.arange(0)
    return Candidates(places + first_id, logits[places])

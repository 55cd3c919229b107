"""Sampling a draft token, with a rough probability that needs no sums over the vocabulary."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import Candidates, TopKFilter
from spmd.kernels.formats import Floats
from spmd.sampling.sampler import Sample, SampleRequest, top_k_indices

RIVALS = 10  # the probability is taken among so many of each slice's most likely tokens
RIVAL_GAP = 5.0  # a logit that is further below the largest adds next to nothing


class DraftRequest(SampleRequest, frozen=True):
    """It samples with the target model's noise, so that similar logits give the same token."""

    @classmethod
    def like(cls, target: SampleRequest) -> "DraftRequest":
        params = target.params if target.params.top_k else replace(target.params, top_p=1.0)
        return cls(params, target.position, target.vocab_size, target.adjustments)

    def top_k_filter(self, first_id: int) -> TopKFilter | None:
        found = super().top_k_filter(first_id)
        return found._replace(k=max(found.k, RIVALS)) if found and not found.temperature else None

    def shortlist(self, logits: Floats, first_id: int) -> Candidates:
        own = super().shortlist(logits, first_id)
        if not np.isfinite(own.logits).any():
            return own
        near = np.flatnonzero(logits >= own.logits.max() - RIVAL_GAP)
        indices = np.union1d(own.ids - first_id, near[top_k_indices(logits[near], RIVALS)])
        return Candidates(indices + first_id, logits[indices])

    def result(self, candidates: Candidates, masses: NDArray[np.int64] | None) -> Sample:
        token = self._choose(candidates, None)
        logit = candidates.logits[candidates.ids == token][0]
        return Sample(token, float(logit - np.logaddexp.reduce(candidates.logits)))

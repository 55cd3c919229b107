"""A request's penalties and logit biases, updated as it generates tokens."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from spmd.config import SamplingSettings
from spmd.sampling.sampler import Adjustments


class Penalties:
    def __init__(
        self,
        prompt: Sequence[int],
        settings: SamplingSettings,
        repetition: float,
        suppressed: Sequence[int] = (),
    ):
        self._repetition, self._settings = repetition, settings
        self._seen = np.unique(np.array(prompt if repetition != 1 else (), np.int32))
        biases = settings.logit_bias | dict.fromkeys(suppressed, -np.inf)
        self._biased_ids = np.fromiter(biases, np.int32)
        self._biases = np.fromiter(biases.values(), np.float32)
        self._counts: Counter[int] = Counter()  # of generated tokens, if they are penalised
        self._penalizes_counts = bool(settings.presence_penalty or settings.frequency_penalty)

    def accept(self, token: int) -> None:
        if self._penalizes_counts:
            self._counts[token] += 1
        if self._repetition != 1 and token not in self._seen:
            self._seen = np.append(self._seen, np.int32(token))

    def adjustments(self, draft: list[int], allowed: bytes | None) -> Adjustments | None:
        """Returns the changes to the logits that follow the output so far and then `draft`."""
        if not (
            self._repetition != 1 or self._penalizes_counts or len(self._biased_ids) or allowed
        ):
            return None
        seen, biased_ids, biases = self._seen, self._biased_ids, self._biases
        if draft and self._repetition != 1:
            seen = np.append(seen, np.array(draft, np.int32))
        if self._penalizes_counts:
            counts, settings = self._counts + Counter(draft), self._settings
            occurrences = np.fromiter(counts.values(), np.float64)
            penalties = settings.presence_penalty + settings.frequency_penalty * occurrences
            biased_ids = np.append(biased_ids, np.fromiter(counts, np.int32))
            biases = np.append(biases, -penalties.astype(np.float32))
        return Adjustments(
            seen.tobytes(), self._repetition, biased_ids.tobytes(), biases.tobytes(), allowed
        )

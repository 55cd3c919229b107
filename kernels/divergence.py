"""The distance between two predictions of a token."""

import numpy as np

from spmd.kernels.formats import Floats

FLOOR = -80  # the exponential of less would be subnormal, which is slow


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(np.maximum(shifted, FLOOR)).sum(-1, keepdims=True))
    return shifted


def kl_divergence(reference: Floats, other: Floats) -> Floats:
    """Returns KL(reference || other) in nats, for each row of log-probabilities."""
    divergences: Floats = (np.exp(np.maximum(reference, FLOOR)) * (reference - other)).sum(-1)
    return divergences

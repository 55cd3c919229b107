import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.engine.sampling import Sampler


def distribution(logits, sampler):
    """The filters as usually written: sort, cut, and renormalise."""
    order = np.argsort(-logits)
    kept = np.exp((logits[order] - logits.max()).astype(float) / sampler.temperature)
    kept = kept[: sampler.top_k or None]
    kept = kept[np.cumsum(kept) - kept < sampler.top_p * kept.sum()]
    kept = kept[kept >= sampler.min_p]
    chances = np.zeros(len(logits))
    chances[order[: len(kept)]] = kept / kept.sum()
    return chances


@given(
    st.integers(0, 99), st.integers(0, 300), st.floats(0.01, 1), st.sampled_from([0, 0.01, 0.3, 1])
)
def test_filters_keep_the_usual_tokens(seed, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).standard_normal(200, np.float32) * 2
    sampler = Sampler(1.0, top_k, top_p, min_p)
    kept = sampler.candidates(logits - logits.max())
    np.testing.assert_array_equal(kept, np.flatnonzero(distribution(logits, sampler)))


@pytest.mark.parametrize("sampler", [Sampler(1.5), Sampler(0.8, top_k=6, top_p=0.9, seed=-3)])
def test_samples_follow_the_distribution(sampler):
    logits, draws = np.random.default_rng(0).standard_normal(12, np.float32), 8000
    counts = np.bincount([sampler.choose(logits, at) for at in range(draws)], minlength=12)
    expected = draws * distribution(logits, sampler)
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_a_token_that_wins_unfiltered_also_wins_among_fewer():
    logits = np.random.default_rng(0).standard_normal(50, np.float32)
    best = np.argsort(-logits)[:10]
    pairs = [
        (Sampler(1).choose(logits, at), Sampler(1, 10).choose(logits, at)) for at in range(200)
    ]
    assert {free == cut for free, cut in pairs if free in best} == {True}


def test_broken_logits_are_not_sampled():
    with pytest.raises(FloatingPointError):
        Sampler(0).choose(np.float32([1, np.nan]), 0)

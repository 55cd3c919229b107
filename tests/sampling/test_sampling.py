from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spmd.kernels.backend import Candidates
from spmd.kernels.noise import gumbel_noise
from spmd.sampling.logits_requests import NllRequest
from spmd.sampling.sampler import Adjustments, SampleRequest, SamplingParams


def distribution(logits, params):
    """The filters as usually written: sort, cut, and renormalise."""
    order = np.argsort(-logits)
    kept = np.exp((logits[order] - logits.max()).astype(float) / params.temperature)
    kept = kept[: params.top_k or None]
    kept = kept[np.cumsum(kept) - kept < params.top_p * kept.sum()]
    kept = kept[kept >= params.min_p]
    probs = np.zeros(len(logits))
    probs[order[: len(kept)]] = kept / kept.sum()
    return probs


def evaluate(request, logits, borders=()):
    """Returns the result as ranks would compute it, whose slices end at these borders."""
    parts = [(logits[a:b].copy(), a) for a, b in pairwise([0, *sorted(borders), len(logits)])]
    shortlists = [request.shortlist(*part) for part in parts]
    joined = Candidates(*map(np.concatenate, zip(*shortlists, strict=True)))
    query = request.needs_masses and request.mass_query(joined)
    return request.result(joined, sum(query.masses(own) for own, _ in parts) if query else None)


borders = st.lists(st.integers(0, 200), max_size=8)


@settings(max_examples=500)
@given(
    st.builds(
        SamplingParams,
        temperature=st.sampled_from([0.1, 1, 30]),
        top_k=st.sampled_from([0, 0, 1, 7, 300]),
        top_p=st.sampled_from([1, 0.95, 0.5, 0.01]),
        min_p=st.sampled_from([0, 0, 0.01, 0.3, 1]),
        seed=st.integers(0, 2**32),
    ),
    borders,
)
def test_a_split_vocabulary_gives_the_best_score_that_the_usual_filters_keep(params, borders):
    logits = np.random.default_rng(params.seed).standard_normal(200, np.float32) * 2
    with np.errstate(divide="ignore"):
        draws = np.log(distribution(logits[:190], params))
    draws += gumbel_noise(params.seed, 5, np.arange(190))
    assert evaluate(SampleRequest(params, 5, 190), logits, borders).token == draws.argmax()


@pytest.mark.parametrize(
    "params", [SamplingParams(1.5), SamplingParams(0.8, top_k=6, top_p=0.9, seed=-3)]
)
def test_samples_follow_the_distribution(params):
    logits, draws = np.random.default_rng(0).standard_normal(12, np.float32), 8000
    counts = np.bincount(
        [evaluate(SampleRequest(params, at, 12), logits).token for at in range(draws)],
        minlength=12,
    )
    expected = draws * distribution(logits, params)
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_even_flat_logits_have_few_candidates():
    logits = np.random.default_rng(0).standard_normal(150_000, np.float32)
    shortlists = [
        SampleRequest(SamplingParams(50, top_p=0.9), at, 150_000).shortlist(logits, 0)
        for at in range(9)
    ]
    assert max(len(each.ids) for each in shortlists) < 30


@given(st.integers(0, 199), borders)
def test_the_nll_is_right_and_does_not_depend_on_the_split(token, borders):
    logits = np.random.default_rng(token).standard_normal(200, np.float32) * 9
    expected = np.log(np.exp(logits.astype(float)).sum()) - logits[token]
    assert evaluate(NllRequest(token), logits, borders) == evaluate(NllRequest(token), logits)
    assert evaluate(NllRequest(token), logits) == pytest.approx(expected, abs=1e-6)


@given(
    st.sampled_from([SamplingParams(0), SamplingParams(2, top_p=0.9), SamplingParams(1, top_k=2)]),
    borders,
)
def test_penalties_biases_and_logprobs_follow_their_definitions(params, borders):
    logits = np.random.default_rng(len(borders)).standard_normal(200, np.float32) * 3
    repeated, shifted = np.argsort(-logits)[[0, 1, 150]], np.array([7, 199])
    ids = [np.int32(each).tobytes() for each in ([*repeated, repeated[0]], [*shifted, 7])]
    adjustments = Adjustments(ids[0], 1.5, ids[1], np.float32([10, -100, -1]).tobytes())
    sample = evaluate(SampleRequest(params, 3, 200, adjustments, logprobs=4), logits, borders)

    logits[repeated] = np.where(
        logits[repeated] > 0, logits[repeated] / 1.5, logits[repeated] * 1.5
    )
    logits[shifted] += [9, -100]
    expected = logits - np.log(np.exp(logits.astype(float)).sum())
    assert sample.token == evaluate(SampleRequest(params, 3, 200), logits).token
    assert sample.logprob == pytest.approx(expected[sample.token], abs=1e-5)
    top_logprobs = {id: expected[id] for id in np.argsort(-expected)[:4]}
    assert dict(sample.top_logprobs) == pytest.approx(top_logprobs, abs=1e-5)


def test_noise_is_gumbel_and_unrelated_between_ids_positions_and_seeds():
    ids = np.arange(150_000)
    noise = [gumbel_noise(seed, position, ids) for seed in (0, 1) for position in (0, 1)]
    related = np.corrcoef([*noise, *(np.roll(noise[0], steps) for steps in (1, 2, 256))])
    assert np.abs(related - np.eye(7)).max() < 4.5 / len(ids) ** 0.5
    uniform = np.sort(np.exp(-np.exp(-noise[0].astype(float))))
    assert np.abs(uniform - ids / len(ids)).max() < 2 / len(ids) ** 0.5

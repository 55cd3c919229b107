import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.topology.links import Links, order_ring
from support import jobs

CHECK = jobs.HERE / "check_collectives.py"


@pytest.mark.parametrize("ranks", [2, 5, *map(jobs.thorough, (3, 6, 7, 8, 11))])
def test_every_algorithm_agrees_with_numpy_and_on_all_ranks(ranks):
    jobs.run(jobs.python(CHECK, 24, ranks=ranks), SPMD_DEBUG="1")


@pytest.mark.alone
def test_so_do_two_levels():
    with jobs.network([2, 1, 3]) as launch:
        jobs.run(launch(CHECK, 12))


@given(st.permutations(range(8)))
def test_a_ring_crosses_between_two_switches_only_twice(places):
    is_near = np.equal.outer(*[np.array(places) // 4] * 2)
    links = Links(np.full((8, 8), 50.0).tolist(), [], np.where(is_near, 110.0, 11).tolist())
    ring = order_ring(links)
    assert sorted(ring) == list(range(8))
    assert sum(not is_near[a, b] for a, b in zip(ring, np.roll(ring, 1), strict=True)) == 2


def test_a_ring_avoids_a_bad_link_and_ignores_noise():
    rates = np.random.default_rng(0).uniform(90, 110, (5, 5))
    assert order_ring(Links(np.zeros((5, 5)).tolist(), [], rates.tolist())) == (0, 1, 2, 3, 4)
    rates[4, 0] = 10
    ring = order_ring(Links(np.zeros((5, 5)).tolist(), [], rates.tolist()))
    assert 4 not in (ring[1], ring[-1])

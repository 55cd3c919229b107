"""Reusing one check of the network, and noticing that the network has changed."""

import numpy as np

from spmd.topology import link_survey
from spmd.topology.links import Links


def links_of(rates):
    latencies = np.full_like(rates, 50).tolist()
    return Links(latencies, latencies, rates.tolist(), latencies)


def test_a_stage_takes_the_links_of_its_own_hosts():
    links = links_of(np.arange(9.0).reshape(3, 3))
    assert links.between([2, 0]).megabytes_per_s == [[8, 6], [2, 0]]


def test_one_slow_link_is_a_change_and_noise_is_not():
    rates = np.full((3, 3), 100.0)
    before = links_of(rates)
    assert not link_survey.have_changed(before, links_of(rates * 1.5))
    rates[2, 1] = 10
    assert link_survey.have_changed(before, links_of(rates))
    assert link_survey.have_changed(links_of(rates), before)

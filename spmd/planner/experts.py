"""Whether ranks split a mixture inside each expert, or by whole experts."""

from functools import cache

import numpy as np

from spmd.io.spec import Mixture
from spmd.io.tensors import Split, panelled_axis
from spmd.parallel.shard import divide

# What a rank spends on an expert beside its matrices, as so many more columns of it.
# `benchmarks/expert_splits.py` measures this.
OVERHEAD_COLUMNS = 16


@cache
def busiest_columns(mixture: Mixture, shares: tuple[float, ...], whole_experts: bool) -> float:
    """The work of the rank that a token waits for, over its share, in columns of experts."""
    axis, fractions = panelled_axis(mixture.width, Split.FFN), np.array(shares) / sum(shares)
    if whole_experts:
        held = [len(each) for each in divide(mixture.experts, shares)]
        chosen = np.random.default_rng(0).multivariate_hypergeometric(held, mixture.active, 64)
        work = chosen * (axis.length + OVERHEAD_COLUMNS)
    else:
        widths = np.array([[len(each) * axis.unit for each in divide(axis.units, shares)]])
        work = mixture.active * (widths + OVERHEAD_COLUMNS) * (widths > 0)
    return float((work / fractions).max(axis=1).mean())


def imbalance(mixture: Mixture, shares: tuple[float, ...]) -> float:
    """How much longer a token waits for whole experts than if they fell evenly on the ranks."""
    even = mixture.active * (panelled_axis(mixture.width, Split.FFN).length + OVERHEAD_COLUMNS)
    return busiest_columns(mixture, shares, True) / even


def prefers_whole(mixture: Mixture, shares: tuple[float, ...]) -> bool:
    return busiest_columns(mixture, shares, True) < busiest_columns(mixture, shares, False)

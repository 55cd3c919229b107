"""Whether ranks split an MoE layer inside each expert, or by whole experts."""

from functools import cache
from typing import NamedTuple

import numpy as np

from spmd.parallel.shard import divide

# What a rank spends on an expert beside its matrices, counted in columns of the expert.
# `benchmarks/expert_splits.py` measures this.
OVERHEAD_COLUMNS = 16


class ExpertShape(NamedTuple):
    experts: int
    active: int
    width: int  # of one expert
    unit: int  # how many of its columns go to a rank together


@cache
def busiest_columns(shape: ExpertShape, shares: tuple[float, ...], whole_experts: bool) -> float:
    """Returns the mean work of a token's busiest rank, in expert columns, divided by its share."""
    if whole_experts:
        held = [len(each) for each in divide(shape.experts, shares)]
        chosen = np.random.default_rng(0).multivariate_hypergeometric(held, shape.active, 64)
        work = chosen * (shape.width + OVERHEAD_COLUMNS)
    else:
        units = divide(shape.width // shape.unit, shares)
        widths = np.array([[len(each) * shape.unit for each in units]])
        work = shape.active * (widths + OVERHEAD_COLUMNS) * (widths > 0)
    return float((work / (np.array(shares) / sum(shares))).max(axis=1).mean())


def imbalance(shape: ExpertShape, shares: tuple[float, ...]) -> float:
    """Returns how much longer a token waits for whole experts than if they were spread evenly."""
    return busiest_columns(shape, shares, True) / (shape.active * (shape.width + OVERHEAD_COLUMNS))


def prefers_whole(shape: ExpertShape, shares: tuple[float, ...]) -> bool:
    return busiest_columns(shape, shares, True) < busiest_columns(shape, shares, False)

"""Sharing out a mix's bytes among the matrices, by how much each gains from them."""

import heapq
from collections.abc import Mapping
from itertools import pairwise

from msgspec import structs

from spmd.io.header import Header

# From the smallest up: each format's squared error on normal weights, as a part of their squares.
ERRORS = {"q2_t": 0.11, "q3_t": 0.024, "q4_t": 0.0056, "q5_s": 0.0016, "q6_s": 4e-4, "q8_0": 3e-5}


def share_bits(header: Header, sensitivities: Mapping[str, float]) -> dict[str, str]:
    """Returns formats that take no more bytes than the header's, so that forecasts still hold.

    Every matrix starts in the smallest format. The step up that gains most for each byte is taken,
    until none fits. A matrix without a sensitivity keeps its format.
    """
    tensors = [each for each in header.tensors if each.name in sensitivities]
    uniform = {
        format: structs.replace(header, formats=dict.fromkeys(header.formats, format))
        for format in ERRORS
    }
    smallest, larger = next(iter(ERRORS)), dict(pairwise(ERRORS))
    formats = header.formats | dict.fromkeys(sensitivities, smallest)
    spare = sum(header.size(each) - uniform[smallest].size(each) for each in tensors)
    steps: list[tuple[float, int, int]] = []

    def offer(index: int) -> None:
        tensor = tensors[index]
        if (now := formats[tensor.name]) in larger:
            cost = uniform[larger[now]].size(tensor) - uniform[now].size(tensor)
            gain = sensitivities[tensor.name] * (ERRORS[now] - ERRORS[larger[now]])
            heapq.heappush(steps, (-gain / cost, index, cost))

    for index in range(len(tensors)):
        offer(index)
    while steps:
        _, index, cost = heapq.heappop(steps)
        if cost <= spare:
            name, spare = tensors[index].name, spare - cost
            formats[name] = larger[formats[name]]
            offer(index)
    return formats

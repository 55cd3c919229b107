"""Cutting a range into consecutive parts whose sizes differ by at most one."""

from itertools import pairwise


def even_borders(size: int, count: int) -> list[int]:
    return [size * n // max(count, 1) for n in range(count + 1)]


def even_parts(whole: range, count: int) -> list[range]:
    return [whole[start:stop] for start, stop in pairwise(even_borders(len(whole), count))]

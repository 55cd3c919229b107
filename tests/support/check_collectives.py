"""Run on every rank: holds each algorithm to NumPy, over seeded sizes, chunks and rings."""

import sys

import numpy as np

from spmd.cli.job import job
from spmd.comm import wire
from spmd.comm.algorithms import ALL_GATHERS, ALL_REDUCES
from spmd.comm.group import MPI_PATH, SHARED_PATH, CollectivePath, Group
from spmd.comm.script import Player, Script
from spmd.comm.wire import Wire
from spmd.io.cache_folder import cache_folder
from spmd.kernels.reference import quantize_activations
from spmd.kernels.runtime import isa
from spmd.kernels.runtime.compiler import Compiler

ROUNDING = {"f32": 2**-23, "f16": 2**-11, "q8": 1.07 / 252}  # of a block's peak


def play(write, *args):
    write(script := Script(player), *args)
    script.play()


def paths(names):
    if len(group.hosts) == 1:
        return [SHARED_PATH, MPI_PATH]
    return [
        *(CollectivePath(name, int(rng.choice([300, 5000, 200_000]))) for name in names),
        MPI_PATH,
    ]


def pairwise_sum(parts):
    return parts[0] if len(parts) == 1 else np.add(*map(pairwise_sum, np.array_split(parts, 2)))


def check_all_reduce(rows, width, name):
    format = Wire.for_all_reduce(name, width)
    parts = rng.standard_normal((world.size, rows, width), np.float32)
    parts *= np.float32(10) ** rng.integers(-20, 36, (rows, 1)).astype(np.float32)
    expected = parts.sum(0, dtype=float).reshape(-1, format.values)
    peaks = np.abs(parts).reshape(-1, *expected.shape).max(2, keepdims=True).sum(0)
    results = {}
    for path in paths(ALL_REDUCES):
        x = parts[world.rank].copy()
        play(group.all_reduce, x, format, path)
        is_chain = path.algorithm in ("ring", "mpi") or name == "f32"
        roundings = world.size if is_chain else TREE_LEVELS
        errors = np.abs(x.reshape(expected.shape) - expected)
        assert (errors <= roundings * ROUNDING[name] * peaks).all(), (path, name)
        assert len(set(world.collect(x.tobytes(), bytes))) == 1, f"{path}: ranks differ"
        results[path.algorithm] = x.tobytes()
    if name == "f32" and len(group.hosts) == world.size:
        assert results["doubling"] == pairwise_sum(parts).tobytes()
    assert len({bits for how, bits in results.items() if how not in ("ring", "mpi")}) == 1


def check_all_gather(rows, format):
    widths = tuple(int(n) * format.values for n in rng.integers(0, 6, world.size))
    whole = rng.standard_normal((rows, sum(widths)), np.float32) * np.float32(1e3)
    own = np.split(whole, np.cumsum(widths), axis=1)[world.rank].copy()
    seen = quantize_activations if format == wire.INT8 else np.asarray
    for path in paths(ALL_GATHERS):
        out = np.full_like(whole, np.nan)
        play(group.all_gather, own, widths, out, format, path)
        np.testing.assert_array_equal(seen(out), seen(whole))


def check_outliers():
    """Beside a value that is 10,000 times as large, the others keep their precision."""
    x = rng.uniform(-1, 1, (3, 128)).astype(np.float32)
    x[:, 5] = 1e4
    expected = x * world.size
    play(group.all_reduce, x, Wire.for_all_reduce("q8", 128), paths(ALL_REDUCES)[0])
    np.testing.assert_allclose(
        x, expected, rtol=1e-4, atol=world.size * TREE_LEVELS * ROUNDING["q8"]
    )


def check_nan_is_kept(name):
    x = np.ones((2, 128), np.float32)
    x[0, 70] = np.nan if world.rank == world.size - 1 else 1
    play(group.all_reduce, x, Wire.for_all_reduce(name, 128), paths(ALL_REDUCES)[0])
    assert np.isnan(x[0, 70]) and np.isfinite(x[1]).all(), name


with job() as world:
    player = Player(world.fatal_copy(), 0, Compiler(isa.available()[0], cache_folder("kernels")))
    rng = np.random.default_rng(world.size)
    TREE_LEVELS = 1 + (world.size - 1).bit_length()  # each rounds once
    for is_flat in (True, False):
        group = Group(world.fatal_copy(), world.rank, is_flat)
        for case in range(int(sys.argv[1])):
            group.ring = tuple(rng.permutation(len(group.hosts)).tolist())
            rows = int(rng.choice([1, 1, 2, 7, 33, 301]))
            check_all_reduce(rows, 32 * int(rng.integers(1, 14)), list(ROUNDING)[case % 3])
            check_all_gather(rows, [wire.F32, wire.INT8][case % 2])
        check_outliers()
        for name in ROUNDING:
            check_nan_is_kept(name)
        group.close()

"""Threads, many more than there are cores, so that each is interrupted at any moment."""

import ctypes
import threading
import time
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import psutil
import pytest

from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Segment
from spmd.kernels.calls import ALL_ROWS, PlannedCall, call_table
from spmd.kernels.cpu.abi import PART, TASK_COLUMNS, AddArgs
from spmd.kernels.cpu.lowering.call_list import native
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import Matrix
from spmd.kernels.ops import Buffer
from spmd.kernels.reference import Reference
from spmd.kernels.runtime.abi import SLEEPERS, Kernel, KernelFunction, pointer, record
from spmd.kernels.runtime.pool import FOLLOW, LEAD, Pool
from support import backends
from support.jobs import until
from support.matrices import random_codes

ADD, ABSENT = native("rowwise:add"), KernelFunction(lambda *_: None)


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


@pytest.fixture
def addresses():
    return backends.backend_named("cpu").compiler.load([LEAD, FOLLOW, ADD])


@pytest.mark.parametrize(
    ("threads", "are_stalled"), [(2, False), (7, False), (19, False), (64, False), (64, True)]
)
def test_each_task_runs_once_and_after_those_that_it_needs(addresses, threads, are_stalled):
    """Phases of random sizes add rows of one array to another, and then back."""
    rng, calls = np.random.default_rng(threads), []
    start = rng.standard_normal((2, 2000, 16), np.float32)
    found, expected, counts = start.copy(), start.copy(), np.arange(1000)

    def add(to, at, source, rows, **links):
        x, out = pointer(found[1 - to, source:]), pointer(found[to, at:])
        args = AddArgs(pointer(counts[rows:]), x, 0.25 - to / 2, out, 16)
        calls.append(PlannedCall(None, ADD, record(args), args.rows, 1, 1, **links))
        expected[to, at:][:rows] += np.float32(args.branch_scale) * expected[1 - to, source:][:rows]

    for _ in range(100):
        rows, more, source = (1000 ** rng.random(3)).astype(int) - 1
        add(0, 0, source, rows, overlaps=True)
        add(0, 1000, 0, more)
        add(1, 0, 0, rows, fuses=True)
        add(0, 0, 0, rows)
    if are_stalled:
        addresses[FOLLOW] = address_of(ABSENT)
    with closing(Pool(addresses, threads, 64)) as pool:
        for _ in range(5):
            found[:] = start
            pool.step(call_table(calls, addresses), np.zeros(len(calls) + 1, np.int64))
            np.testing.assert_array_equal(found, expected)


def test_sleeping_threads_wake_and_a_transfer_stays_on_the_leader(addresses):
    """No task ends until every thread is in one."""
    threads, one, callers = 11, np.ones(1, np.int64), []
    everyone = threading.Barrier(threads, timeout=30)
    meet = KernelFunction(lambda *_: everyone.wait())
    poll = KernelFunction(lambda *_: callers.append(threading.current_thread()))
    addresses |= {Kernel("meet"): address_of(meet), Kernel("poll"): address_of(poll)}
    calls = [
        PlannedCall(None, Kernel("meet"), one, pointer(one), 1, threads, overlaps=True),
        PlannedCall(None, Kernel("poll"), one, pointer(one), ALL_ROWS, 1),
    ]
    with closing(Pool(addresses, threads, 64)) as pool:
        until(lambda: pool._tree[SLEEPERS] == threads - 1)
        pool.step(call_table(calls, addresses), np.zeros(3, np.int64))
    assert not everyone.broken and callers == [threading.current_thread()]


def test_threads_that_wake_to_no_new_phase_go_back_to_sleep(addresses):
    """A waker may be held up until all have slept again. They must not then wake each other."""
    with closing(Pool(addresses, 4, 64)) as pool:
        followers = [psutil.Process(each.native_id) for each in pool._followers]

        def sleeps():
            return sum(each.num_ctx_switches().voluntary for each in followers)

        until(lambda: pool._tree[SLEEPERS] == len(followers))
        before, pool._tree[SLEEPERS] = sleeps(), len(followers) - 1
        ctypes.CDLL(None).sem_post(pool._semaphore)
        until(lambda: pool._tree[SLEEPERS] == len(followers))
        time.sleep(0.05)
        assert sleeps() - before <= len(followers) + 1


def wide_layers(head_width, format):
    """Attention, a recurrent state, an MLP and experts, on rows that take several tasks each."""
    heads, width = 2 * TASK_COLUMNS // head_width + 1, TASK_COLUMNS + 64
    residual, x, branch = (Buffer(name, width) for name in ("residual", "x", "branch"))
    q, gate, out, inner = (Buffer(name, heads * head_width) for name in ("q", "g", "out", "inner"))
    k, v, scores = Buffer("k", 3 * head_width), Buffer("v", 3 * head_width), Buffer("scores", 16)
    ids, shares, slots = Buffer("ids", 16), Buffer("shares", 16), Buffer("slots", 64, slots=3)
    cache, group, experts = (
        ops.Cache(0, 3, head_width),
        -(-heads // 3),
        ops.Experts(5, 3, range(5), ids),
    )
    rope = ops.Rope(tuple(10000.0 ** -np.linspace(0, 1, head_width // 2)))
    add_norm = ops.AddNorm(residual, branch, "norm", 1e-5, x)
    program = (
        ops.Embed("embedding", 0, residual),
        replace(add_norm, branch=None),
        *(ops.Matmul(x, each.name, each) for each in (q, k, v, gate)),
        *(ops.CausalConv(each, f"{each.name} taps", head_width, 2) for each in (k, v)),
        ops.RopeStore(q, k, v, cache, rope),
        ops.Attend(q, cache, group, 0, 0.1, out),
        ops.SigmoidGate(out, gate),
        ops.GatedNorm(out, gate, "head norm", head_width, head_width, 1e-5),
        ops.Matmul(out, "down", branch),
        add_norm,
        ops.GatedMatmul(x, "g", "q", inner),
        ops.Matmul(inner, "down", branch),
        add_norm,
        ops.Matmul(x, "scores", scores),
        ops.Route(scores, 5, 3, True, ids, shares),
        ops.ExpertGatedMatmul(x, experts, "gates", "ups", 32, slots),
        ops.ExpertMatmul(slots, experts, "downs", shares, branch),
        ops.Add(branch, residual),
    )
    shapes = {each.name: (each.width, width) for each in (q, k, v, gate, scores)}
    shapes |= {"embedding": (32, width), "down": (width, q.width), "downs": (5 * width, 64)}
    shapes |= {"gates": (5 * 64, width), "ups": (5 * 64, width)}
    sizes = {"norm": width, "head norm": head_width, "k taps": 2 * k.width, "v taps": 2 * k.width}
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    weights = {name: normal(size) for name, size in sizes.items()}
    for n, (name, shape) in enumerate(shapes.items()):
        values = (
            normal(*shape) / 32 if format == "f16" else random_codes(FORMATS[format], *shape, n)
        )
        weights[name] = Matrix.pack(FORMATS[format], values)
    return ops.Program(program, residual), weights


def run(program, weights, threads, lengths):
    """Returns each step's batch and result, as a sequence grows by these lengths."""
    backend, steps = replace(backends.backend_named("cpu"), threads=threads), []
    tokens = np.random.default_rng(1).integers(32, size=sum(lengths)).tolist()
    with closing(backend.bind(program, weights, Capacity(PART, (32,), 0, 2 * PART))) as compiled:
        for start, stop in pairwise(accumulate(lengths, initial=0)):
            batch = [Segment(tokens[start:stop], start, [range(32)], 0)]
            steps.append((batch, compiled.run(batch).copy()))
    return steps


@pytest.mark.parametrize("head_width", [64, 96])  # the second does not divide a task's columns
def test_64_threads_give_the_bits_of_one(head_width):
    """The last steps' context is split into parts."""
    layers, lengths = wide_layers(head_width, "q4_0"), [1, 1, 3, 2, PART - 12, *[1, 2, 1] * 8]
    alone, shared = ([out for _, out in run(*layers, threads, lengths)] for threads in (1, 64))
    assert np.isfinite(np.concatenate(alone)).all()
    np.testing.assert_array_equal(np.concatenate(shared), np.concatenate(alone))


def test_rows_of_several_tasks_give_the_reference():
    layers = wide_layers(96, "f16")
    reference = Reference(*layers)
    for batch, out in run(*layers, 3, [3, PART - 3, 2]):
        np.testing.assert_allclose(out, reference.run(batch), 5e-3, 5e-3)

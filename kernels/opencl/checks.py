"""Checks of a driver against the NumPy reference, before a model relies on it."""

from collections.abc import Callable
from contextlib import closing

import numpy as np

from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Executable, Segment, StateSlots, Weights
from spmd.kernels.errors import BackendError
from spmd.kernels.formats import BLOCK, LANES, Floats
from spmd.kernels.opencl.devices import DeviceInfo
from spmd.kernels.reference import Reference

Bind = Callable[[ops.Program, Weights, Capacity], Executable]
CAPACITY = Capacity(4, (1,), 1, 8, snapshots=1)
STEPS = (
    Segment([0] * 4, 0, [[0]], 1, 2, StateSlots(snapshots=((1, 1),))),
    Segment([0], 3, [[0]], 1, 0, StateSlots(accepted=1)),
    Segment([0], 1, [[0]], 1, 0, StateSlots(source=1)),
)


def check_close(info: DeviceInfo, found: Floats, expected: Floats) -> None:
    if not np.abs(found - expected).max() < 0.05 * np.abs(expected).max():
        raise BackendError(f"{info.identity} computes wrong results; try a newer driver")


def check_recurrent_kernels(info: DeviceInfo, bind: Bind, model: ops.Program) -> None:
    """Runs one head of the model's recurrent layers, on the very kernels that they compile to."""
    rules = {
        (op.key_width, op.decays_per_channel) for op in model.ops if isinstance(op, ops.DeltaRule)
    }
    taps = {op.taps for op in model.ops if isinstance(op, ops.CausalConv)}
    rng = np.random.default_rng(0)
    for key_width, decays_per_channel in rules:
        program, weights, inputs = _layer(key_width, decays_per_channel, taps)
        reference = Reference(program, weights)
        with closing(bind(program, weights, CAPACITY)) as executable:
            for segment in STEPS:
                for buffer in inputs:
                    values = rng.standard_normal((len(segment.tokens), buffer.width), np.float32)
                    reference.buffers[buffer] = values
                    executable.write(buffer, values)
                check_close(info, executable.run([segment]), reference.run([segment]))


def _layer(
    key_width: int, decays_per_channel: bool, taps: set[int]
) -> tuple[ops.Program, Weights, list[ops.Buffer]]:
    """Returns a program, its weights and its inputs."""
    queries, keys = (ops.Buffer(name, key_width) for name in "qk")
    values, gate, out = (ops.Buffer(name, BLOCK) for name in "vgo")
    decay = ops.Buffer("decay", key_width if decays_per_channel else LANES)
    shape = key_width, BLOCK, 1, 0, 0, decays_per_channel, 1.0
    program: tuple[ops.Op, ...] = (
        ops.Decay(decay, "bias", "rate"),
        *(ops.CausalConv(values, f"conv{n}", BLOCK, n) for n in taps),
        ops.DeltaRule("state", queries, keys, values, decay, gate, *shape, out),
        ops.GatedNorm(out, gate, "norm", BLOCK, BLOCK, 1e-2),
        ops.SigmoidGate(out, gate),
    )
    sizes = {"bias": decay.width, "rate": decay.width, "norm": BLOCK}
    sizes |= {f"conv{n}": n * BLOCK for n in taps}
    weights = {name: np.linspace(-1, -0.1, size, dtype=np.float32) for name, size in sizes.items()}
    return ops.Program(program, out), weights, [queries, keys, values, gate, decay]

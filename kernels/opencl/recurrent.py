"""Launches of the kernels that keep a recurrent state."""

from spmd.kernels import ops
from spmd.kernels.backend import MAX_DRAFT
from spmd.kernels.formats import LANES
from spmd.kernels.opencl.commands import Grid
from spmd.kernels.opencl.launcher import Launcher
from spmd.kernels.opencl.shapes import KEY_PARTS
from spmd.kernels.step_rows import NO_SLOT

STATE_CONSTANTS = {"MAX_DRAFT": MAX_DRAFT, "NO_SLOT": NO_SLOT}


def causal_conv(launcher: Launcher, op: ops.CausalConv) -> None:
    held, step = launcher.workspace.buffer, launcher.inputs.buffer
    weight = launcher.workspace.vector(op.weight, op.x.width * op.taps)
    path, constants = "state causal_conv causal_conv", STATE_CONSTANTS | {"TAPS": op.taps}
    for part in launcher.workspace.state(op.state):
        grid = launcher.items(part.heads * op.head_width // 4)
        args = (
            step,
            *part,
            weight,
            held(op.x),
            op.x.width // 4,
        )
        launcher.launch(path, launcher.inputs.scans, grid, *args, **constants)


def delta_rule(launcher: Launcher, op: ops.DeltaRule) -> None:
    held, step = launcher.workspace.buffer, launcher.inputs.buffer
    inputs = launcher.inputs
    items = 1 if launcher.shapes.is_for_processor else LANES * KEY_PARTS
    keys = held(op.queries), held(op.keys), op.keys.width, op.group, op.head_offset
    decays = held(op.decay), op.decay.width, 0 if op.decays_per_channel else op.first_gate
    betas = held(op.beta), op.beta.width, op.first_gate
    constants = STATE_CONSTANTS | {
        "KEY_WIDTH": op.key_width,
        "DECAYS_PER_CHANNEL": int(op.decays_per_channel),
        "L2_EPSILON": f"{ops.L2_EPSILON}f",
        "PARTS": KEY_PARTS,
        "ITEMS": items,
    }
    for part in launcher.workspace.state(op.state):
        args = (
            step,
            *part,
            *keys,
            held(op.values),
            op.values.width,
            *decays,
            *betas,
        )
        grid = Grid(part.heads * op.value_width // LANES, (items, 1), is_grouped=True)
        path, out = "state delta_rule delta_rule", (float(op.scale), held(op.out))
        launcher.launch(path, inputs.scans, grid, *args, *out, **constants)
        path, grid = "state delta_rule keep_drafts", launcher.items(part.heads * part.draft_floats)
        launcher.launch(path, inputs.scans_if_drafted, grid, *args, **constants)

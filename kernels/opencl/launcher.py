"""What the lowering of every op needs: grids, launches, and the quantised copies of buffers."""

from typing import Any

import pyopencl as cl

from spmd.kernels import ops
from spmd.kernels.formats import BLOCK, LANES
from spmd.kernels.opencl.commands import Commands, Count, Grid
from spmd.kernels.opencl.device import SPAN, Device
from spmd.kernels.opencl.inputs import Inputs
from spmd.kernels.opencl.shapes import Shapes
from spmd.kernels.opencl.workspace import Workspace


class Launcher:
    op: ops.Op  # that the next launches belong to

    def __init__(
        self,
        device: Device,
        shapes: Shapes,
        workspace: Workspace,
        inputs: Inputs,
        commands: Commands,
    ) -> None:
        self.shapes, self.workspace, self.inputs = shapes, workspace, inputs
        self.commands, self._device = commands, device
        self.up_to_date = set[ops.Buffer]()  # the buffers whose quantised copies are

    def launch(self, path: str, rows: Count, grid: Grid, *args: Any, **constants: object) -> None:
        """`path` is the files of a program, and then the kernel's name."""
        files, _, name = path.rpartition(" ")
        # Only the products tell one integer dot from another, so the rest are compiled once.
        dot = self.shapes.dot if "products" in files or self.shapes.dot == "float" else "plain"
        constants |= {"DOT": f"DOT_{dot.upper()}", "PREFETCHES": int(self.shapes.prefetches)}
        if grid.size_x:
            kernel = self._device.kernel(files, name, constants)
            self.commands.launch(self.op, kernel, rows, grid, args)

    def rows(self, buffer: ops.Buffer) -> Count:
        return self.inputs.counts[buffer.rows :]

    def items(self, size_x: int) -> Grid:
        """So many work items for each row."""
        return Grid(size_x, (min(self.shapes.group, 64), 1))

    def groups(self, size_x: int, items: int = 1024) -> Grid:
        """So many work-groups for each row, each of which has work for `items`."""
        return Grid(size_x, (min(self.shapes.group, items), 1), is_grouped=True)

    def by_vectors(
        self, path: str, out: ops.Buffer, *args: Any, lanes: int = LANES, **constants: object
    ) -> None:
        """Launches a work item for each vector of `out`."""
        vectors, memory = out.width // lanes, self.workspace.buffer(out)
        self.launch(path, self.rows(out), self.items(vectors), *args, memory, vectors, **constants)

    def by_spans(self, path: str, out: ops.Buffer, *args: Any, **constants: object) -> None:
        """Launches a kernel that writes `out` and its quantised copy. See `Span` in common.cl."""
        if out.width % BLOCK:
            raise ValueError(f"{out} is not a whole number of blocks wide")
        blocks = out.width // BLOCK
        grid = self.groups(-(-blocks // SPAN), SPAN * BLOCK // 4)._replace(times=out.slots)
        self.launch(path, self.rows(out), grid, *args, *self.with_copy(out), blocks, **constants)

    def with_copy(self, x: ops.Buffer) -> tuple[cl.Buffer, cl.Buffer]:
        """Returns the memory of `x` and of its quantised copy, which the caller must fill."""
        self.up_to_date.add(x)
        size = 16 + BLOCK * (4 if self.shapes.dot == "float" else 1)  # of a `Quantized` block
        row_bytes = x.slots * x.width // BLOCK * size
        copy = self.workspace.scratch(f"quantised {x.name}", x.rows, row_bytes)
        return self.workspace.buffer(x), copy

    def quantized(self, x: ops.Buffer) -> cl.Buffer:
        if x not in self.up_to_date:
            self.by_spans("rowwise quantize_blocks", x)
        return self.with_copy(x)[1]

"""What a layer writes its forward pass against. `spmd.parallel.builder` implements it.

Weights are named by role, within the sublayer that is being built. A method emits this rank's part
of an operation and any collective that it needs, and returns the buffer that holds the result.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from spmd.kernels import ops
from spmd.kernels.ops import Buffer


class Routing(NamedTuple):
    """Each row's chosen experts, and the weights by which their results are summed."""

    ids: Buffer
    weights: Buffer
    active: int


class Builder(Protocol):
    @property
    def residual(self) -> Buffer:
        """The residual stream, which every rank holds whole."""

    @property
    def layer(self) -> int:
        """The number of the decoder layer."""

    def emit(self, op: ops.Op) -> None:
        """Adds an op that needs nothing from other ranks, or an `Attend`, which sees all pages."""

    def buffer(self, name: str, width: int) -> Buffer: ...

    def with_every_row(self, x: Buffer) -> Buffer:
        """Attention takes all of a step's rows, even where the others have been dropped."""

    def weight(self, role: str) -> str:
        """The name by which an op refers to a tensor."""

    def local_units(self, role: str) -> range:
        """Which units of a tensor's rows, such as heads, this rank holds. There may be none."""

    def kv_cache(
        self,
        kv_heads: int,
        queries_per_kv: int,
        head_width: int,
        window: int | None,
        latent_width: int = 0,
    ) -> ops.Cache:
        """This rank's part of the cache of a layer that has so many KV heads in all."""

    def embed(self, role: str, scale: float, out: Buffer) -> None:
        """Fills `out` with each token's row of a table."""

    def column_parallel(self, x: Buffer, role: str) -> Buffer:
        """This rank's columns of x @ weight.T."""

    def gated_column_parallel(
        self,
        x: Buffer,
        gate: str,
        up: str,
        activation: ops.Activation,
        routing: Routing | None = None,
        limit: float | None = None,
        biases: tuple[str, str] | None = None,
    ) -> Buffer:
        """This rank's columns of activation(x @ gate.T) * (x @ up.T), by each chosen expert.

        For the `limit`, see `ops.GatedMatmul`. Only experts have `biases`, which are held whole.
        """

    def row_parallel(
        self, x: Buffer, role: str, routing: Routing | None = None, input_is_parallel: bool = True
    ) -> Buffer:
        """All of x @ weight.T, from this rank's columns of x; or the chosen experts' sum."""

    def partial_results(
        self, x: Buffer, role: str, routing: Routing | None = None, name: str = "branch"
    ) -> Buffer:
        """The first half of `row_parallel`. Such results may be scaled by row, and added up."""

    def reduce_results(self, partial: Buffer, role: str) -> Buffer:
        """The second half of `row_parallel`, which combines the ranks' partial results."""

    def reduce_together(self, partials: Mapping[str, Buffer]) -> list[Buffer]:
        """A `reduce_results` for each role, in one all-reduce."""

    def local(self, x: Buffer, role: str) -> Buffer:
        """All of x @ weight.T, which each rank computes for its own use."""

    def replicated(self, x: Buffer, role: str) -> Buffer:
        """All of x @ weight.T, with the same bits on every rank."""

    def logits(self, hidden: Buffer, role: str) -> Buffer:
        """A `column_parallel` of the final hidden states, in the rows whose logits are wanted."""

    def sharded_norm(self, inputs: Mapping[str, Buffer], epsilon: float) -> None:
        """RMS-normalises column-parallel results in place, each over the columns of all ranks."""

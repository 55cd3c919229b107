"""A mixture of experts: gated MLPs, of which a router picks a few for each token."""

from collections.abc import Iterator

from spmd.kernels import ops
from spmd.kernels.formats import LANES
from spmd.models.builder import Builder, Routing
from spmd.models.layers.base import Layer
from spmd.models.layers.mlp import Mlp
from spmd.models.tensors import Axis, Sensitivity, Tensor, round_up


class Moe(Layer, frozen=True, tag="moe"):
    expert: Mlp
    experts: int
    active: int
    renormalize: bool  # whether the active experts' weights are scaled to sum to 1

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        # The router is tiny, and a rounding error in it picks another expert.
        scores = Axis(self.experts, round_up(self.experts, LANES))
        yield Tensor("router", scores, Axis.whole(hidden), Sensitivity.UNQUANTIZED)
        for tensor in self.expert.tensors(hidden):
            # Experts alternate unit by unit, so that a rank's rows of all of them are contiguous.
            interleave = tensor.rows.unit if tensor.is_column_parallel else 0
            role = f"expert_{tensor.role}"
            yield tensor._replace(role=role, experts=self.experts, interleave=interleave)

    def forward(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        scores, width = b.replicated(x, "router"), round_up(self.active, LANES)
        ids, weights = b.buffer("expert ids", width), b.buffer("expert weights", width)
        b.emit(ops.Route(scores, self.experts, self.active, self.renormalize, ids, weights))
        routing, activation = Routing(ids, weights, self.active), self.expert.activation
        inner = b.gated_column_parallel(x, "expert_gate", "expert_up", activation, routing)
        return b.row_parallel(inner, "expert_down", routing)

    def describe(self) -> str:
        return f"{self.active} of {self.experts} experts, {self.expert.describe()}"

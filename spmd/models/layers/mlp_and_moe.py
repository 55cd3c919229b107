"""Gemma 4's FFN: a dense MLP beside a mixture of experts, each between norms of its own."""

from collections.abc import Iterator

from spmd.kernels import ops
from spmd.models.builder import Builder
from spmd.models.layers.base import Layer
from spmd.models.layers.mlp import Mlp
from spmd.models.layers.moe import Moe
from spmd.models.layers.norm import RmsNorm
from spmd.models.tensors import Sensitivity, Tensor

NORMS = "ffn_norm", "expert_norm", "router_norm", "dense_post_norm", "expert_post_norm"


class MlpAndMoe(Layer, frozen=True, tag="mlp_and_moe"):
    """Its input is the residual stream itself."""

    dense: Mlp
    moe: Moe
    epsilon: float

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        yield from (RmsNorm(role, self.epsilon).tensor(hidden) for role in NORMS)
        for tensor in self.dense.tensors(hidden):
            # As with a shared expert, every token reads it, and it is a small part of the model.
            yield tensor._replace(sensitivity=Sensitivity.HIGH).after_norm("ffn_norm")
        yield from (tensor.after_norm("expert_norm") for tensor in self.moe.tensors(hidden))

    def forward(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        def norm(role: str, x: ops.Buffer, gain: float = 1.0) -> ops.Buffer:
            return RmsNorm(role, self.epsilon).forward(b, x, gain, name=role)

        inner = b.gated_column_parallel(norm("ffn_norm", x), "gate", "up", self.dense.activation)
        dense = b.partial_results(inner, "down", name="dense branch")
        routing = self.moe.route(b, norm("router_norm", x, x.width**-0.5))
        gated = "expert_gate", "expert_up", self.moe.expert.activation
        inner = b.gated_column_parallel(norm("expert_norm", x), *gated, routing)
        routed = b.partial_results(inner, "expert_down", routing)
        # Each is normalised before they are added, so both must travel.
        dense, routed = b.reduce_together({"down": dense, "expert_down": routed})
        dense, routed = norm("dense_post_norm", dense), norm("expert_post_norm", routed)
        b.emit(ops.Add(dense, routed))
        return routed

    def describe(self) -> str:
        return f"{self.moe.describe()}, beside a dense FFN, {self.dense.describe()}"

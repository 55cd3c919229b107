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
    shared: Mlp | None = None  # an expert that every token goes through
    gates_shared: bool = False  # whether its result is weighed by the sigmoid of a projection
    scoring: ops.Scoring = "softmax"
    has_selection_bias: bool = False  # transformers' e_score_correction_bias
    groups: int = 1  # see `ops.Route`
    active_groups: int = 1
    scale: float = 1.0  # of the routed experts' weights
    has_expert_scales: bool = False
    has_biases: bool = False  # on the router, and on each matrix of the routed experts

    def __post_init__(self) -> None:
        if self.scoring != "sigmoid" and (self.has_selection_bias or self.groups > 1):
            raise ValueError("a selection bias and groups of experts need sigmoid scoring")
        if not 0 < self.active_groups <= self.groups or self.experts % self.groups:
            raise ValueError(
                f"cannot choose {self.active_groups} of {self.groups} equal groups "
                f"of {self.experts} experts"
            )
        size = self.experts // self.groups
        if self.groups > 1 and (size < 2 or size * self.active_groups < self.active):
            raise ValueError(f"groups of {size} experts are too small to choose {self.active} from")

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        # The router is tiny, and a rounding error in it picks another expert.
        scores = Axis(self.experts, round_up(self.experts, LANES))
        yield Tensor("router", scores, Axis.whole(hidden), Sensitivity.UNQUANTIZED)
        yield from (Tensor(role, scores) for role in self._router_vectors())
        for tensor in self.expert.tensors(hidden):
            # Experts alternate unit by unit, so that a rank's rows of all of them are contiguous.
            interleave = tensor.rows.unit if tensor.is_column_parallel else 0
            role = f"expert_{tensor.role}"
            yield tensor._replace(role=role, experts=self.experts, interleave=interleave)
            if self.has_biases:  # small enough that every rank holds all of them
                yield Tensor(f"{role}_bias", tensor.rows._replace(parts=self.experts, unit=0))
        if self.shared:
            for tensor in self.shared.tensors(hidden):
                # Every token reads it, and it is a small part of the model.
                yield tensor._replace(role=f"shared_{tensor.role}", sensitivity=Sensitivity.HIGH)
        if self.gates_shared:
            score = Axis(1, LANES)
            yield Tensor("shared_router", score, Axis.whole(hidden), Sensitivity.UNQUANTIZED)

    def forward(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        routing, activation, limit = self.route(b, x), self.expert.activation, self.expert.limit
        biases = ("expert_gate_bias", "expert_up_bias") if self.has_biases else None
        inner = b.gated_column_parallel(
            x, "expert_gate", "expert_up", activation, routing, limit, biases
        )
        routed = b.partial_results(inner, "expert_down", routing)
        if self.shared:
            self._add_shared(b, x, self.shared, routed)
        out = b.reduce_results(routed, "expert_down")
        if self.has_biases:  # after the ranks' results are summed, so that each counts once
            bias, (ids, weights, active) = b.weight("expert_down_bias"), routing
            b.emit(ops.AddExpertBiases(out, bias, self.experts, active, ids, weights))
        return out

    def route(self, b: Builder, x: ops.Buffer) -> Routing:
        scores, width = b.replicated(x, "router"), round_up(self.active, LANES)
        ids, weights = b.buffer("expert ids", width), b.buffer("expert weights", width)
        names = {role: b.weight(role) for role in self._router_vectors()}
        choice = self.experts, self.active, self.renormalize
        b.emit(
            ops.Route(
                scores,
                *choice,
                ids,
                weights,
                self.scoring,
                bias=names.get("router_bias"),
                selection_bias=names.get("selection_bias"),
                groups=self.groups,
                active_groups=self.active_groups,
                scale=self.scale,
                expert_scales=names.get("expert_scales"),
            )
        )
        return Routing(ids, weights, self.active)

    def describe(self) -> str:
        shared = f", and a shared one, {self.shared.describe()}" if self.shared else ""
        return f"{self.active} of {self.experts} experts, {self.expert.describe()}{shared}"

    def _router_vectors(self) -> list[str]:
        has = {
            "router_bias": self.has_biases,
            "selection_bias": self.has_selection_bias,
            "expert_scales": self.has_expert_scales,
        }
        return [role for role in has if has[role]]

    def _add_shared(self, b: Builder, x: ops.Buffer, shared: Mlp, routed: ops.Buffer) -> None:
        """Adds it before the ranks' results are combined, so that it needs no sync of its own."""
        inner = b.gated_column_parallel(
            x, "shared_gate", "shared_up", shared.activation, limit=shared.limit
        )
        result = b.partial_results(inner, "shared_down", name="shared branch")
        if not result.width:
            return
        if self.gates_shared:
            b.emit(ops.SigmoidGate(result, b.local(x, "shared_router"), is_per_row=True))
        b.emit(ops.Add(result, routed))

"""What GLM and others take from DeepSeek V3: its experts, its router and its multi-token head."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from spmd.models.family import Count, CountOrZero, Family, Width
from spmd.models.gguf_keys import EXPERT_KEYS, Keys, MtpLayers
from spmd.models.layers.sublayer import AnyLayer
from spmd.models.rope import Positive
from spmd.models.spec import MtpHead
from spmd.models.tensor_names import EXPERTS_APART, Names, in_checkpoint, is_spare_mtp, with_names


class DeepseekMoe(Family, kw_only=True):
    """A subclass adds its attention, and its own defaults. These are DeepSeek V3's."""

    gguf_keys: ClassVar[Mapping[str, str]] = {
        **EXPERT_KEYS,
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_count": "n_shared_experts",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "expert_gating_func": "scoring_func",
        "expert_weights_norm": "norm_topk_prob",
        "expert_weights_scale": "routed_scaling_factor",
        "leading_dense_block_count": "first_k_dense_replace",
        "nextn_predict_layers": "num_nextn_predict_layers",
    }

    moe_intermediate_size: Width = 2048
    n_routed_experts: Count = 256
    num_local_experts: Count | None = None  # the other name for it
    n_shared_experts: CountOrZero | None = 1
    num_experts_per_tok: Count = 8
    first_k_dense_replace: CountOrZero = 3
    n_group: Count | None = 8
    topk_group: Count | None = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Positive = 2.5
    num_nextn_predict_layers: MtpLayers | None = None
    num_mtp_layers: MtpLayers = 1  # the other name for it
    # transformers passes these over, but the models' own code follows them.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        absent = {"n_shared_experts": 0, "first_k_dense_replace": 0, "norm_topk_prob": False}
        absent |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1, "num_mtp_layers": 0}
        return absent | super().config_from_gguf(keys)

    @property
    def mtp_layers(self) -> int:
        given = self.num_nextn_predict_layers
        return self.num_mtp_layers if given is None else given

    def mtp_name(self, name: str) -> str | None:
        """A config may turn the head off, and leave its tensors."""
        is_off = not self.mtp_layers and name.startswith(f"model.layers.{self.num_hidden_layers}.")
        return None if is_off else self.gguf_name(name)

    def gguf_name(self, stored: str) -> str | None:
        return None if is_spare_mtp(stored, self.num_hidden_layers, self.mtp_layers) else stored

    def checkpoint_names(self) -> Names:
        shared = {
            f"shared_{role}": in_checkpoint(f"mlp.shared_experts.{role}_proj.weight")
            for role in ("gate", "up", "down")
        }
        return with_names(super().checkpoint_names(), **EXPERTS_APART, **shared)

    def is_dense(self, index: int) -> bool:
        """Whether a layer has no experts. The multi-token head is the layer after the last."""
        return index < self.first_k_dense_replace

    def ffn(self, index: int) -> AnyLayer:
        if self.is_dense(index):
            return super().ffn(index)
        width, experts = self.moe_intermediate_size, self.num_local_experts or self.n_routed_experts
        return replace(
            self.moe(width, experts, self.num_experts_per_tok, bool(self.norm_topk_prob)),
            shared=self.mlp(width * self.n_shared_experts) if self.n_shared_experts else None,
            scoring="sigmoid",
            has_selection_bias=True,
            groups=self.n_group or 1,
            active_groups=self.topk_group or 1,
            scale=self.routed_scaling_factor,
        )

    def mtp_head(self) -> MtpHead | None:
        if not self.mtp_layers:
            return None
        return self.make_mtp_head(self.decoder_layer(self.num_hidden_layers))

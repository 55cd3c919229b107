"""Granite 4's dense models. They share a config with its hybrids, whose Mamba layers we lack."""

from typing import Any

from spmd.errors import UserError
from spmd.models.families.granite import Granite
from spmd.models.family import Width
from spmd.models.gguf_keys import Keys
from spmd.models.layers.mlp import Mlp
from spmd.models.rope import Rope
from spmd.models.selections import section
from spmd.models.spec import ModelSpec
from spmd.models.tensor_names import Names, in_checkpoint, with_names

ATTENTION_TYPES = ("attention", "full_attention")


class Granite4(Granite, kw_only=True):
    model_type = "granitemoehybrid"
    gguf_architecture = "granite"

    shared_intermediate_size: Width = 1024
    num_local_experts: int | None = 8
    position_embedding_type: str | None = None

    @classmethod
    def claims_gguf(cls, keys: Keys) -> bool:
        return isinstance(keys.get("attention.head_count_kv"), list)

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        """It has the KV heads of each layer, with 0 for a Mamba layer."""
        config = super().config_from_gguf(keys)
        kv_heads = config["num_key_value_heads"]
        if len(sizes := set(map(str, kv_heads)) - {"0"}) != 1:
            raise UserError(f"layers with {len(sizes)} numbers of KV heads are not supported")
        width = keys.get("expert_shared_feed_forward_length") or config.get("intermediate_size")
        return config | {
            "num_key_value_heads": max(kv_heads),
            "layer_types": ["attention" if each else "mamba" for each in kv_heads],
            "shared_intermediate_size": width,
            "num_local_experts": 0,
            "position_embedding_type": "rope",
        }

    def checkpoint_names(self) -> Names:
        return with_names(
            super().checkpoint_names(),
            gate=in_checkpoint("shared_mlp.input_linear.weight", section(0)),
            up=in_checkpoint("shared_mlp.input_linear.weight", section(1)),
            down=in_checkpoint("shared_mlp.output_linear.weight"),
        )

    def spec(self) -> ModelSpec:
        if self.num_local_experts or set(self.layer_types or ["mamba"]) - set(ATTENTION_TYPES):
            raise UserError("Granite 4 with Mamba layers or experts is not supported")
        return super().spec()

    def layer_type(self, index: int) -> str:
        return self.layer_types[index] if self.layer_types else "attention"

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.position_embedding_type == "rope" else None

    def ffn(self, index: int) -> Mlp:
        return self.mlp(self.shared_intermediate_size)

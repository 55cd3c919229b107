"""Granite 3's mixtures of experts."""

from typing import ClassVar

from spmd.models.families.granite import Granite
from spmd.models.family import Count
from spmd.models.gguf_keys import EXPERT_KEYS
from spmd.models.layers.moe import Moe
from spmd.models.selections import section
from spmd.models.tensor_names import Names, in_checkpoint, with_names


class GraniteMoe(Granite, kw_only=True):
    model_type = "granitemoe"
    gguf_architecture = "granitemoe"
    gguf_keys: ClassVar = {**Granite.gguf_keys, **EXPERT_KEYS}

    num_local_experts: Count = 8
    num_experts: Count | None = None  # the newer name
    num_experts_per_tok: Count = 2

    def checkpoint_names(self) -> Names:
        return with_names(
            super().checkpoint_names(),
            router=in_checkpoint("block_sparse_moe.router.layer.weight"),
            expert_gate=in_checkpoint("block_sparse_moe.input_linear.weight", section(0)),
            expert_up=in_checkpoint("block_sparse_moe.input_linear.weight", section(1)),
            expert_down=in_checkpoint("block_sparse_moe.output_linear.weight"),
        )

    def ffn(self, index: int) -> Moe:
        experts = self.num_experts or self.num_local_experts
        return self.moe(self.intermediate_size, experts, self.num_experts_per_tok)

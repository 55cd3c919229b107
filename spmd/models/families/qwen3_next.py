"""Qwen3-Next: Qwen3.5's mixture of experts, with its projections fused key head by key head."""

from msgspec.structs import replace

from spmd.models.families.qwen3_5 import PER_HEAD, PROJECTED, Qwen35Moe
from spmd.models.family import Count
from spmd.models.gguf_keys import MtpLayers
from spmd.models.layers.moe import Moe
from spmd.models.layers.sublayer import AnyLayer
from spmd.models.tensor_names import Names


class Qwen3Next(Qwen35Moe, kw_only=True):
    model_type = "qwen3_next"
    gguf_architecture = "qwen3next"

    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    mtp_num_hidden_layers: MtpLayers = 1  # its config leaves this out
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def checkpoint_projections(self) -> Names:
        module = "model.layers.{layer}.linear_attn"
        return self._by_key_head(f"{module}.in_proj_qkvz.weight", f"{module}.in_proj_ba.weight")

    def gguf_merged(self) -> Names:
        """Only early files have `ssm_in`."""
        return self._by_key_head("blk.{layer}.ssm_in.weight", "blk.{layer}.ssm_ba.weight")

    def gguf_head_order(self, names: Names) -> Names:
        return names

    def ffn(self, index: int) -> AnyLayer:
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return self.mlp(self.intermediate_size)
        moe = super().ffn(index)
        assert isinstance(moe, Moe)
        return replace(moe, renormalize=self.norm_topk_prob)

    def _by_key_head(self, projections: str, per_head: str) -> Names:
        heads = self.linear_num_key_heads
        return {
            **self.sections(PROJECTED, projections, heads),
            **self.sections(PER_HEAD, per_head, heads),
        }

"""DeepSeek V3 and R1: latent attention, with the experts and the head of `DeepseekMoe`."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
import numpy as np

from spmd.errors import UserError
from spmd.kernels.formats import BLOCK
from spmd.models.families.deepseek_moe import DeepseekMoe
from spmd.models.family import Count, Length, Width
from spmd.models.gguf_keys import Keys
from spmd.models.layers.latent_attention import LatentAttention
from spmd.models.rope import yarn_mscale
from spmd.models.selections import Selection, Selector, by_head, reordered, rope_order, section
from spmd.models.spec import DecoderLayer
from spmd.models.tensor_names import Name, Names, in_checkpoint, in_gguf, with_names

LATENT_NORM_EPSILON = 1e-6  # transformers and DeepSeek's code do not pass `rms_norm_eps` on
# Older GGUF files leave out the router's groups, so V3 and R1 are known by vocabulary and experts.
V3_SIZES, V3_GROUPS = (129280, 256), {"expert_group_count": 8, "expert_group_used_count": 4}


class DeepseekV3(DeepseekMoe, kw_only=True):
    model_type = "deepseek_v3"
    gguf_architecture = "deepseek2"
    gguf_keys: ClassVar[Mapping[str, str]] = {
        **DeepseekMoe.gguf_keys,
        "attention.q_lora_rank": "q_lora_rank",
        "attention.kv_lora_rank": "kv_lora_rank",
        "rope.dimension_count": "qk_rope_head_dim",
        # Older files have a head's sizes in the usual keys. The later keys here override those.
        "attention.value_length": "v_head_dim",
        "attention.key_length_mla": "head_dim",
        "attention.value_length_mla": "v_head_dim",
        "rope.scaling.yarn_log_multiplier": "yarn_log_multiplier",
    }

    intermediate_size: Width | None = 18432
    max_position_embeddings: Length = 4096
    q_lora_rank: Width | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool | None = True

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        if (keys.get("vocab_size"), keys.get("expert_count")) == V3_SIZES:
            keys = {**V3_GROUPS, **keys}
        # Without a scoring function it is DeepSeek V2, whose softmax is refused.
        config: dict[str, Any] = {"scoring_func": "softmax"} | super().config_from_gguf(keys)
        sizes = config["head_dim"], config.get("qk_rope_head_dim")
        head, rotary = msgspec.convert(sizes, tuple[int, int])
        mscale = 10 * msgspec.convert(config.pop("yarn_log_multiplier", 0), float)
        if mscale and config["rope_scaling"]:
            config["rope_scaling"] |= {"mscale": mscale, "mscale_all_dim": mscale}
        rank = config.get("q_lora_rank") or None
        return config | {"qk_nope_head_dim": head - rotary, "q_lora_rank": rank}

    def checkpoint_names(self) -> Names:
        def named(module: str) -> Name:
            return in_checkpoint(f"self_attn.{module}.weight")[0]

        queries = named("q_b_proj" if self.q_lora_rank else "q_proj")
        return with_names(
            super().checkpoint_names(),
            query_down=(named("q_a_proj"),),
            query_down_norm=(named("q_a_layernorm"),),
            latent_norm=(named("kv_a_layernorm"),),
            **self._parts(queries, named("kv_a_proj_with_mqa"), named("kv_b_proj")),
        )

    def gguf_names(self) -> Names:
        def named(module: str) -> Name:
            return in_gguf(f"attn_{module}.weight")[0]

        queries = named("q_b" if self.q_lora_rank else "q")
        parts = self._parts(queries, named("kv_a_mqa"), named("kv_b"))
        return with_names(
            {**super().gguf_names(), **parts},
            query_down=(named("q_a"),),
            query_down_norm=(named("q_a_norm"),),
            latent_norm=(named("kv_a_norm"),),
            key_up=(named("k_b")._replace(rows=by_head),),
            value_up=(named("v_b")._replace(rows=by_head),),
        )

    def _parts(self, queries: Name, latent: Name, up: Name) -> Names:
        """Three stored matrices hold two of ours each."""
        heads, nope = self.num_attention_heads, self.qk_nope_head_dim
        rotary, is_adjacent = self.qk_rope_head_dim, bool(self.rope_interleave)

        def turning(others: int, count: int) -> Selector:
            order = rope_order(count, rotary, rotary, is_adjacent)
            return reordered(section(1, (others, rotary), count), lambda _: order)

        stored = np.arange(heads * (nope + self.v_head_dim))
        keys = Selection(stored.shape, stored.reshape(heads, -1)[:, :nope].ravel())
        return {
            "query_nope": (queries._replace(rows=section(0, (nope, rotary), heads)),),
            "query_rope": (queries._replace(rows=turning(nope, heads)),),
            "latent": (latent._replace(rows=section(0, (self.kv_lora_rank, rotary))),),
            "key_rope": (latent._replace(rows=turning(self.kv_lora_rank, 1)),),
            "key_up": (up._replace(rows=lambda _: keys, is_transposed_by_head=True),),
            "value_up": (up._replace(rows=section(1, (nope, self.v_head_dim), heads)),),
        }

    def decoder_layer(self, index: int) -> DecoderLayer:
        for option in "q_lora_rank", "kv_lora_rank":
            if (rank := getattr(self, option)) and rank % BLOCK:
                raise UserError(f"{option}={rank} is not a multiple of {BLOCK}")
        attention = LatentAttention(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            nope_dim=self.qk_nope_head_dim,
            rope_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            scale=self.score_scale(index),
            rope=self.make_rope(index, self.rope_base, self.scaling),
            epsilon=LATENT_NORM_EPSILON,
        )
        ffn = self.ffn(index)
        return DecoderLayer(self.sublayer("attention", attention), self.sublayer("ffn", ffn))

    def head_size(self, index: int) -> int:
        """The part that rope turns, which transformers takes for `head_dim`."""
        return self.qk_rope_head_dim

    def score_scale(self, index: int) -> float:
        scaling, size = self.scaling, self.qk_nope_head_dim + self.qk_rope_head_dim
        weight = scaling.mscale_all_dim if scaling.kind != "default" else None
        return float(size**-0.5 * (yarn_mscale(scaling, weight) ** 2 if weight else 1))

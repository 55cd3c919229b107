"""Qwen3.5 to 3.8, dense and with experts: three layers in four are Gated DeltaNets.

Their other layers have gated attention, with rope on part of each head.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from spmd.errors import UserError
from spmd.kernels.formats import Floats
from spmd.models.family import Count, Family, Length, SourceHints, Width, text_config
from spmd.models.gguf_keys import EXPERT_KEYS, Keys, MtpLayers
from spmd.models.layers.attention import Attention
from spmd.models.layers.gated_delta_net import CONVOLVED, GatedDeltaNet
from spmd.models.layers.sublayer import AnyLayer
from spmd.models.rope import RopeScaling
from spmd.models.selections import Indexes, conv_taps, reordered, section
from spmd.models.spec import DecoderLayer, MtpHead
from spmd.models.tensor_names import (
    EXPERTS_APART,
    Name,
    Names,
    in_checkpoint,
    in_gguf,
    is_spare_mtp,
    one_plus,
    with_changes,
    with_names,
)

PROJECTED = *CONVOLVED, "delta_gate"
PER_HEAD = "delta_beta", "delta_decay"
BY_VALUE_HEAD = (
    *PER_HEAD,
    "delta_value",
    "delta_value_conv",
    "delta_gate",
    "decay_bias",
    "decay_rate",
)
MTP_NAMES = {
    "mtp_embedding_norm": (Name("mtp.pre_fc_norm_embedding.weight", convert=one_plus),),
    "mtp_hidden_norm": (Name("mtp.pre_fc_norm_hidden.weight", convert=one_plus),),
    "mtp_projection": (Name("mtp.fc.weight"),),
    "mtp_final_norm": (Name("mtp.norm.weight", convert=one_plus),),
}
CENTRED_NORMS = "attention_norm", "ffn_norm", "query_norm", "key_norm", "final_norm"
# Only the first MTP head is used, with the model's own embedding and output matrix.
UNUSED = re.compile(r"(model\.)?visual\.|mtp\.(layers\.[1-9]|embed_tokens)")
LAYER_TYPES = "full_attention", "linear_attention"


class MropeScaling(RopeScaling):
    """An image has three positions, for three sections of the frequencies. Text's are equal."""

    mrope_section: list[int] | None = None
    mrope_interleaved: bool | None = None


class Qwen35(Family, kw_only=True):
    model_type = "qwen3_5"
    gguf_architecture = "qwen35"
    gguf_permuted: ClassVar = ()
    gguf_keys: ClassVar[Mapping[str, str]] = {
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "ssm.inner_size": "gguf_values_width",
        "full_attention_interval": "full_attention_interval",
        "attention.recurrent_layers": "gguf_recurrent_layers",
        "rope.dimension_count": "gguf_rotary_size",
        "rope.dimension_sections": "mrope_section",
        "nextn_predict_layers": "mtp_num_hidden_layers",
    }

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Length = 32768
    partial_rotary_factor: float | None = 0.25
    rope_scaling: MropeScaling | None = None
    rope_parameters: MropeScaling | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=8)] = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    output_gate_type: Literal["silu", "swish"] | None = None
    mtp_num_hidden_layers: MtpLayers = 0
    gguf_rotary_size: Count | None = None

    # Reading a source

    @classmethod
    def from_config(cls, raw: Mapping[str, Any], hints: SourceHints) -> Family:
        return super().from_config(text_config(raw) if "text_config" in raw else raw, hints)

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        config = super().config_from_gguf(keys) | {"partial_rotary_factor": 1.0}
        layers = msgspec.convert(config.get("num_hidden_layers"), Count)
        width = msgspec.convert(config.get("gguf_values_width"), Width)
        heads = msgspec.convert(config.get("linear_num_value_heads"), Count)
        if (recurrent := config.get("gguf_recurrent_layers")) is not None:
            flags = msgspec.convert(recurrent, list[bool | int])[:layers]
            config["layer_types"] = [LAYER_TYPES[bool(each)] for each in flags]
        return config | {"linear_value_head_dim": width // heads}

    @classmethod
    def checkpoint_name(cls, stored: str) -> str | None:
        stored = re.sub(r"^model\.language_model\.", "model.", stored)
        stored = re.sub(r"^model\.mtp\.", "mtp.", stored)
        return None if UNUSED.match(stored) else super().checkpoint_name(stored)

    def mtp_name(self, name: str) -> str | None:
        if name.startswith("mtp.") and not self.mtp_num_hidden_layers:
            return None
        return re.sub(r"^mtp\.layers\.0\.", f"model.layers.{self.num_hidden_layers}.", name)

    def gguf_name(self, stored: str) -> str | None:
        heads = self.mtp_num_hidden_layers
        return None if is_spare_mtp(stored, self.num_hidden_layers, heads) else stored

    def checkpoint_names(self) -> Names:
        names = with_names(
            {
                **super().checkpoint_names(),
                **self.gated_queries("model.layers.{layer}.self_attn.q_proj"),
            },
            **self.checkpoint_projections(),
            **MTP_NAMES,
            **self.convolutions("model.layers.{layer}.linear_attn.conv1d.weight"),
            decay_bias=in_checkpoint("linear_attn.dt_bias"),
            decay_rate=in_checkpoint("linear_attn.A_log", convert=_decay_rate),
            delta_norm=in_checkpoint("linear_attn.norm.weight"),
            delta_output=in_checkpoint("linear_attn.out_proj.weight"),
        )
        return with_changes(names, CENTRED_NORMS, lambda name: name._replace(convert=one_plus))

    def checkpoint_projections(self) -> Names:
        return {
            **self.sections(CONVOLVED, "model.layers.{layer}.linear_attn.in_proj_qkv.weight"),
            "delta_gate": in_checkpoint("linear_attn.in_proj_z.weight"),
            "delta_beta": in_checkpoint("linear_attn.in_proj_b.weight"),
            "delta_decay": in_checkpoint("linear_attn.in_proj_a.weight"),
        }

    def gguf_names(self) -> Names:
        """The converter has applied the norms' 1 + w and the decay's -exp."""
        names = with_names(
            {**super().gguf_names(), **self.gated_queries("blk.{layer}.attn_q")},
            **self.sections(CONVOLVED, "blk.{layer}.attn_qkv.weight"),
            **self.convolutions("blk.{layer}.ssm_conv1d.weight"),
            delta_gate=in_gguf("attn_gate.weight"),
            delta_beta=in_gguf("ssm_beta.weight"),
            delta_decay=in_gguf("ssm_alpha.weight"),
            decay_bias=in_gguf("ssm_dt.bias"),
            decay_rate=in_gguf("ssm_a"),
            delta_norm=in_gguf("ssm_norm.weight"),
            delta_output=in_gguf("ssm_out.weight"),
            ffn_norm=in_gguf("post_attention_norm.weight"),
        )
        return self.gguf_head_order(with_names(self.gguf_merged(), **names))

    def gguf_merged(self) -> Names:
        """The other layout, in which projections of the same input are one tensor."""
        return {
            **self.sections(PROJECTED, "blk.{layer}.attn_qkv_gate.weight"),
            **self.sections(PER_HEAD, "blk.{layer}.ssm_beta_alpha.weight"),
        }

    def gguf_head_order(self, names: Names) -> Names:
        """GGUF has the first value head of every key head, then the second of each, and so on."""
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if keys in (1, values):
            return names

        def order(length: int) -> Indexes:
            return np.arange(length).reshape(values // keys, keys, -1).swapaxes(0, 1).ravel()

        def by_rows(name: Name) -> Name:
            return name._replace(rows=reordered(name.rows, lambda t: order(t.rows.source_length)))

        columns = order(values * self.linear_value_head_dim)
        names = with_changes(names, BY_VALUE_HEAD, by_rows)
        return with_changes(names, ["delta_output"], lambda name: name._replace(columns=columns))

    def gated_queries(self, module: str) -> Names:
        """Each head's queries are followed by its gates."""
        return self.sections(
            ("query", "attention_gate"), f"{module}.weight", self.num_attention_heads
        )

    def convolutions(self, pattern: str) -> Names:
        taps = self.linear_conv_kernel_dim
        return {
            f"{role}_conv": (name._replace(rows=conv_taps(name.rows, taps)),)
            for role, (name,) in self.sections(CONVOLVED, pattern).items()
        }

    def sections(self, roles: tuple[str, ...], pattern: str, groups: int = 1) -> Names:
        """The names of tensors that are stored as one, in this order."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        values = self.linear_num_value_heads * self.linear_value_head_dim
        sizes = dict(zip(PROJECTED, (keys, keys, values, values), strict=True))
        shares = [sizes.get(role, 1) for role in roles]
        return {role: (Name(pattern, section(n, shares, groups)),) for n, role in enumerate(roles)}

    # The model

    def decoder_layer(self, index: int) -> DecoderLayer:
        if self.layer_type(index) == "full_attention":
            return super().decoder_layer(index)
        delta_net, ffn = self.delta_net(), self.ffn(index)
        return DecoderLayer(self.sublayer("attention", delta_net), self.sublayer("ffn", ffn))

    def mtp_head(self) -> MtpHead | None:
        if not self.mtp_num_hidden_layers:
            return None
        return self.make_mtp_head(super().decoder_layer(self.num_hidden_layers))

    def layer_type(self, index: int) -> str:
        if self.layer_types:
            return LAYER_TYPES[self.layer_types[index] == "linear_attention"]
        return LAYER_TYPES[(index + 1) % self.full_attention_interval != 0]

    def delta_net(self) -> GatedDeltaNet:
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if values % keys:
            raise UserError(f"{keys} linear key heads do not divide {values} value heads")
        if self.hidden_act not in (None, "silu", "swish"):  # which the convolution would use too
            raise UserError(f"hidden_act={self.hidden_act!r:.60} is not supported")
        return GatedDeltaNet(
            key_heads=keys,
            value_heads=values,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_taps=self.linear_conv_kernel_dim,
            epsilon=self.rms_norm_eps,
        )

    def attention(self, index: int, **changes: Any) -> Attention:
        return super().attention(index, qk_norm="per_head", has_gate=True, **changes)

    def rotary_size(self, index: int) -> int:
        return self.gguf_rotary_size or self.part_of_head(index, self.partial_rotary_factor)


class Qwen35Moe(Qwen35, kw_only=True):
    model_type = "qwen3_5_moe"
    gguf_architecture = "qwen35moe"
    gguf_keys: ClassVar[Mapping[str, str]] = {
        **Qwen35.gguf_keys,
        **EXPERT_KEYS,
        "expert_count": "num_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    }

    num_key_value_heads: Count | None = 2
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Width = 512
    shared_expert_intermediate_size: Width = 512

    def checkpoint_names(self) -> Names:
        return with_names(
            super().checkpoint_names(),
            **EXPERTS_APART,
            shared_gate=in_checkpoint("mlp.shared_expert.gate_proj.weight"),
            shared_up=in_checkpoint("mlp.shared_expert.up_proj.weight"),
            shared_down=in_checkpoint("mlp.shared_expert.down_proj.weight"),
            shared_router=in_checkpoint("mlp.shared_expert_gate.weight"),
        )

    def ffn(self, index: int) -> AnyLayer:
        moe = self.moe(self.moe_intermediate_size, self.num_experts, self.num_experts_per_tok)
        shared = self.mlp(self.shared_expert_intermediate_size)
        return replace(moe, shared=shared, gates_shared=True)


class Qwen35Text(Qwen35, kw_only=True):
    """As transformers saves it without its vision tower."""

    model_type = "qwen3_5_text"


class Qwen35MoeText(Qwen35Moe, kw_only=True):
    model_type = "qwen3_5_moe_text"


def _decay_rate(logs: Floats) -> Floats:
    return -np.exp(logs)

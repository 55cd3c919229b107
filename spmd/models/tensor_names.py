"""What checkpoints and GGUF files usually call each tensor. A family adds or replaces entries."""

from collections.abc import Mapping
from typing import NamedTuple


class Name(NamedTuple):
    """`{layer}` is a layer's number. With `{expert}`, each expert has a tensor of its own."""

    pattern: str
    part: int = 0  # where several matrices are fused along their rows: which one this is
    parts: int = 1

    @property
    def is_per_expert(self) -> bool:
        return "{expert}" in self.pattern


Names = Mapping[str, tuple[Name, ...]]  # by role, the names that a tensor may have


def in_checkpoint(name: str, part: int = 0, parts: int = 1) -> tuple[Name]:
    return (Name(f"model.layers.{{layer}}.{name}", part, parts),)


def in_gguf(name: str, part: int = 0, parts: int = 1) -> tuple[Name]:
    return (Name(f"blk.{{layer}}.{name}", part, parts),)


CHECKPOINT_NAMES: Names = {
    "embedding": (Name("model.embed_tokens.weight"),),
    "attention_norm": in_checkpoint("input_layernorm.weight"),
    "query": in_checkpoint("self_attn.q_proj.weight"),
    "key": in_checkpoint("self_attn.k_proj.weight"),
    "value": in_checkpoint("self_attn.v_proj.weight"),
    "query_bias": in_checkpoint("self_attn.q_proj.bias"),
    "key_bias": in_checkpoint("self_attn.k_proj.bias"),
    "value_bias": in_checkpoint("self_attn.v_proj.bias"),
    "query_norm": in_checkpoint("self_attn.q_norm.weight"),
    "key_norm": in_checkpoint("self_attn.k_norm.weight"),
    "attention_output": in_checkpoint("self_attn.o_proj.weight"),
    "ffn_norm": in_checkpoint("post_attention_layernorm.weight"),
    "gate": in_checkpoint("mlp.gate_proj.weight"),
    "up": in_checkpoint("mlp.up_proj.weight"),
    "down": in_checkpoint("mlp.down_proj.weight"),
    # transformers 5 can save any family's experts like this.
    "router": in_checkpoint("mlp.gate.weight"),
    "expert_gate": in_checkpoint("mlp.experts.gate_up_proj", 0, 2),
    "expert_up": in_checkpoint("mlp.experts.gate_up_proj", 1, 2),
    "expert_down": in_checkpoint("mlp.experts.down_proj"),
    "final_norm": (Name("model.norm.weight"),),
    "output": (Name("lm_head.weight"),),
}
GGUF_NAMES: Names = {
    "embedding": (Name("token_embd.weight"),),
    "attention_norm": in_gguf("attn_norm.weight"),
    "query": in_gguf("attn_q.weight"),
    "key": in_gguf("attn_k.weight"),
    "value": in_gguf("attn_v.weight"),
    "query_bias": in_gguf("attn_q.bias"),
    "key_bias": in_gguf("attn_k.bias"),
    "value_bias": in_gguf("attn_v.bias"),
    "query_norm": in_gguf("attn_q_norm.weight"),
    "key_norm": in_gguf("attn_k_norm.weight"),
    "attention_output": in_gguf("attn_output.weight"),
    "attention_post_norm": in_gguf("post_attention_norm.weight"),
    "ffn_norm": in_gguf("ffn_norm.weight"),
    "gate": in_gguf("ffn_gate.weight"),
    "up": in_gguf("ffn_up.weight"),
    "down": in_gguf("ffn_down.weight"),
    "ffn_post_norm": in_gguf("post_ffw_norm.weight"),
    "router": in_gguf("ffn_gate_inp.weight"),
    "expert_gate": (
        *in_gguf("ffn_gate_exps.weight"),
        *in_gguf("ffn_gate_up_exps.weight", 0, 2),
        *in_gguf("ffn_gate.{expert}.weight"),
    ),
    "expert_up": (
        *in_gguf("ffn_up_exps.weight"),
        *in_gguf("ffn_gate_up_exps.weight", 1, 2),
        *in_gguf("ffn_up.{expert}.weight"),
    ),
    "expert_down": (*in_gguf("ffn_down_exps.weight"), *in_gguf("ffn_down.{expert}.weight")),
    "final_norm": (Name("output_norm.weight"),),
    "output": (Name("output.weight"),),
}
# The tensors whose rows llama.cpp's converter reorders for some families, so that rope turns
# adjacent pairs.
ROPE_ROLES = ("query", "key", "query_bias", "key_bias")


def with_names(**own: tuple[Name, ...]) -> Names:
    """The usual checkpoint names, with a family's own tried first."""
    extended = {role: (*names, *CHECKPOINT_NAMES.get(role, ())) for role, names in own.items()}
    return {**CHECKPOINT_NAMES, **extended}

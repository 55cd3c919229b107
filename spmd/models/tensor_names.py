"""What checkpoints and GGUF files usually call each tensor. A family adds or replaces entries."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from spmd.kernels.formats import Floats
from spmd.models.selections import Indexes, Selector, all_rows, section

type Conversion = Callable[[Floats], Floats]


class Name(NamedTuple):
    """Where a tensor is stored, and how.

    `{layer}` is a layer's number. With `{expert}`, each expert has a tensor of its own.
    """

    pattern: str
    rows: Selector = all_rows
    columns: Indexes | None = None  # where each of ours is stored, if they are reordered
    convert: Conversion | None = None  # makes our values from the stored ones, one by one
    is_transposed: bool = False  # whether it is stored as [columns, rows], unless it is in MXFP4
    is_transposed_by_head: bool = False  # then `rows` selects each head's columns

    @property
    def is_per_expert(self) -> bool:
        return "{expert}" in self.pattern


type Names = Mapping[str, tuple[Name, ...]]  # by role, the names that a tensor may have


def in_checkpoint(
    name: str, rows: Selector = all_rows, convert: Conversion | None = None
) -> tuple[Name]:
    return (Name(f"model.layers.{{layer}}.{name}", rows, convert=convert),)


def in_gguf(name: str, rows: Selector = all_rows) -> tuple[Name]:
    return (Name(f"blk.{{layer}}.{name}", rows),)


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
    "sinks": in_checkpoint("self_attn.sinks"),
    "attention_output": in_checkpoint("self_attn.o_proj.weight"),
    "attention_output_bias": in_checkpoint("self_attn.o_proj.bias"),
    "ffn_norm": in_checkpoint("post_attention_layernorm.weight"),
    "gate": in_checkpoint("mlp.gate_proj.weight"),
    "up": in_checkpoint("mlp.up_proj.weight"),
    "down": in_checkpoint("mlp.down_proj.weight"),
    # transformers 5 can save any family's experts like this.
    "router": in_checkpoint("mlp.gate.weight"),
    "selection_bias": in_checkpoint("mlp.gate.e_score_correction_bias"),
    "expert_gate": in_checkpoint("mlp.experts.gate_up_proj", section(0)),
    "expert_up": in_checkpoint("mlp.experts.gate_up_proj", section(1)),
    "expert_down": in_checkpoint("mlp.experts.down_proj"),
    "final_norm": (Name("model.norm.weight"),),
    "output": (Name("lm_head.weight"),),
    "mtp_embedding_norm": in_checkpoint("enorm.weight"),
    "mtp_hidden_norm": in_checkpoint("hnorm.weight"),
    "mtp_projection": in_checkpoint("eh_proj.weight"),
    "mtp_final_norm": in_checkpoint("shared_head.norm.weight"),
}
EXPERTS_APART: Names = {
    f"expert_{role}": in_checkpoint(f"mlp.experts.{{expert}}.{role}_proj.weight")
    for role in ("gate", "up", "down")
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
    "sinks": in_gguf("attn_sinks.weight"),
    "attention_output": in_gguf("attn_output.weight"),
    "attention_output_bias": in_gguf("attn_output.bias"),
    "attention_post_norm": in_gguf("post_attention_norm.weight"),
    "ffn_norm": in_gguf("ffn_norm.weight"),
    "gate": in_gguf("ffn_gate.weight"),
    "up": in_gguf("ffn_up.weight"),
    "down": in_gguf("ffn_down.weight"),
    "ffn_post_norm": in_gguf("post_ffw_norm.weight"),
    "router": in_gguf("ffn_gate_inp.weight"),
    "selection_bias": in_gguf("exp_probs_b.bias"),
    "expert_gate": (
        *in_gguf("ffn_gate_exps.weight"),
        *in_gguf("ffn_gate_up_exps.weight", section(0)),
        *in_gguf("ffn_gate.{expert}.weight"),
    ),
    "expert_up": (
        *in_gguf("ffn_up_exps.weight"),
        *in_gguf("ffn_gate_up_exps.weight", section(1)),
        *in_gguf("ffn_up.{expert}.weight"),
    ),
    "expert_down": (*in_gguf("ffn_down_exps.weight"), *in_gguf("ffn_down.{expert}.weight")),
    "shared_gate": in_gguf("ffn_gate_shexp.weight"),
    "shared_up": in_gguf("ffn_up_shexp.weight"),
    "shared_down": in_gguf("ffn_down_shexp.weight"),
    "shared_router": in_gguf("ffn_gate_inp_shexp.weight"),
    "final_norm": (Name("output_norm.weight"),),
    "output": (Name("output.weight"),),
    "mtp_embedding_norm": in_gguf("nextn.enorm.weight"),
    "mtp_hidden_norm": in_gguf("nextn.hnorm.weight"),
    "mtp_projection": in_gguf("nextn.eh_proj.weight"),
    "mtp_final_norm": (*in_gguf("nextn.shared_head_norm.weight"), Name("output_norm.weight")),
}
# The tensors whose rows llama.cpp's converter reorders for some families, so that rope turns
# adjacent pairs.
ROPE_ROLES = ("query", "key", "query_bias", "key_bias")


def with_names(usual: Names, **own: tuple[Name, ...]) -> Names:
    """The usual names, with a family's own tried first."""
    return {**usual, **{role: (*names, *usual.get(role, ())) for role, names in own.items()}}


def with_changes(names: Names, roles: Collection[str], change: Callable[[Name], Name]) -> Names:
    return {
        role: tuple(map(change, each)) if role in roles else each for role, each in names.items()
    }


def text_name(stored: str, towers: Collection[str]) -> str | None:
    """A wrapped model's tensor as its text model names it, or None if it is of one of `towers`."""
    name = re.sub(r"^(model\.)?language_model\.", r"\1", stored)
    return None if name.removeprefix("model.").partition(".")[0] in towers else name


def is_spare_mtp(name: str, layers: int, heads: int) -> bool:
    """Whether a tensor is of a multi-token head, stored after a model's `layers`, and not needed.

    Only the first head is used, with the model's own embedding and output matrix.
    """
    if not (match := re.match(r"(?:model\.layers|blk)\.(\d{1,9})\.(?:nextn\.)?(.*)", name)):
        return False
    head, copies = (
        int(match[1]) - layers,
        ("embed_tokens.", "shared_head.head.", "shared_head_head."),
    )
    return match[2].startswith(copies) if head == 0 and heads else 0 <= head < heads


def one_plus(weights: Floats) -> Floats:
    """For a norm whose weights are stored around zero."""
    return 1 + weights

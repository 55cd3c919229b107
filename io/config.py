"""A Hugging Face config. Other formats' headers are translated into one, and read the same way."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from spmd.io.rope import Positive, RopeScaling

Count = Annotated[int, Meta(ge=1, le=1024)]
Width = Annotated[int, Meta(ge=1, le=1 << 21)]
Length = Annotated[int, Meta(ge=1, le=1 << 30)]

# Options that change the arithmetic, and the values that we implement.
SUPPORTED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "no_rope_layers": ([],),
    "quantization_config": (),
    "transformers_weights": (),
}


class BlockHalf(Struct):
    """DeciLM describes each half of each layer by itself."""

    no_op: bool = False
    replace_with_linear: bool = False
    n_heads_in_group: Count | None = None
    ffn_mult: Annotated[float, Meta(gt=0, le=64)] | None = None
    width: Width | None = None  # what GGUF gives in place of ffn_mult
    window_length: None = None
    num_sink_tokens: None = None
    sparsify: None = None


class Block(Struct):
    attention: BlockHalf
    ffn: BlockHalf


class Config(Struct):
    hidden_size: Width
    vocab_size: Width
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    intermediate_size: Width | None = None
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False

    max_position_embeddings: Length = 2048
    original_max_position_embeddings: Length | None = None  # overrides the scaling's own
    rope_theta: Positive = 10000.0
    rope_scaling: RopeScaling | None = None
    rope_parameters: RopeScaling | None = None

    sliding_window: Length | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    num_local_experts: Count | None = None
    num_experts: Count | None = None
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Width | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive | None = None
    logits_scaling: Positive = 1.0

    block_configs: list[Block] | None = None

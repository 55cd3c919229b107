"""The base of every family: a Llama-like decoder, of which a family overrides what differs.

A family's fields are those of its config.json, with transformers' defaults. The headers of GGUF
and .m files are translated into such a config, so all sources are read the same way.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from spmd.errors import UserError
from spmd.kernels.formats import BLOCK
from spmd.kernels.ops import Activation
from spmd.models.gguf_keys import Keys, config_from_keys
from spmd.models.layers.attention import Attention
from spmd.models.layers.mlp import Mlp
from spmd.models.layers.moe import Moe
from spmd.models.layers.norm import RmsNorm
from spmd.models.layers.sublayer import AnyLayer, Sublayer
from spmd.models.layers.vocabulary import Embedding, LmHead
from spmd.models.rope import Positive, Rope, RopeScaling, scale_rope
from spmd.models.selections import Indexes, reordered, rope_order
from spmd.models.spec import DecoderLayer, ModelSpec, MtpHead
from spmd.models.tensor_names import CHECKPOINT_NAMES, GGUF_NAMES, ROPE_ROLES, Names, with_changes
from spmd.models.tensors import Tensor

Count = Annotated[int, Meta(ge=1, le=1024)]
CountOrZero = Annotated[int, Meta(ge=0, le=1024)]
Width = Annotated[int, Meta(ge=1, le=1 << 21)]
Length = Annotated[int, Meta(ge=1, le=1 << 30)]

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# Options that change the arithmetic. Unless a family has the field, they must have these values.
NEUTRAL_OPTIONS: dict[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "no_rope_layers": ([],),
    "transformers_weights": (),
}


def text_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the text model within a model that also has vision."""
    text = msgspec.convert(raw.get("text_config"), dict[str, Any])
    return text | {name: value for name, value in raw.items() if name == "tie_word_embeddings"}


class SourceHints(NamedTuple):
    """What a source, or the user, says beyond the config."""

    rope_theta: float | None = None  # overrides the config's
    is_converted: bool = False  # whether it is a GGUF or .m file
    rope_divisors: list[float] | None = None  # of each frequency, which is how GGUF scales Llama 3
    gguf_tensors: Collection[str] = ()  # their names, for what no key tells


class Family(Struct, kw_only=True, dict=True):
    model_type: ClassVar[str]
    gguf_architecture: ClassVar[str]  # counts only in the class that sets it, not in subclasses
    gguf_keys: ClassVar[Mapping[str, str]] = {}  # the config field of each key of its own
    gguf_flags: ClassVar[Mapping[str, str]] = {}  # fields that are true if such a tensor is stored
    gguf_permuted: ClassVar[tuple[str, ...]] = ROPE_ROLES  # those that the converter reorders

    hints = SourceHints()

    hidden_size: Width
    vocab_size: Width
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    intermediate_size: Width | None = None
    hidden_act: str | None = None
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    layer_types: list[str] | None = None
    max_position_embeddings: Length = 2048
    original_max_position_embeddings: Length | None = None  # overrides the scaling's own
    rope_theta: Positive = 10000.0
    rope_scaling: RopeScaling | None = None
    rope_parameters: RopeScaling | None = None

    # Reading a source

    @classmethod
    def from_config(cls, raw: Mapping[str, Any], hints: SourceHints) -> "Family":
        """As in transformers, a field of another family means nothing."""
        for option, values in NEUTRAL_OPTIONS.items():
            if option not in cls.__struct_fields__ and raw.get(option) not in (None, *values):
                raise UserError(f"{option}={raw[option]!r:.60} is not supported")
        family = msgspec.convert(raw, cls)
        family.hints = hints
        return family

    @classmethod
    def claims_gguf(cls, keys: Keys) -> bool:
        """Whether a file of its architecture is of this family, where several share one."""
        return True

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        return config_from_keys(cls.gguf_architecture, keys, cls.gguf_keys)

    @classmethod
    def checkpoint_name(cls, stored: str) -> str | None:
        """A stored tensor's name as `checkpoint_names` has it, or None if it is not needed."""
        return None if stored.endswith("rotary_emb.inv_freq") else stored

    def mtp_name(self, name: str) -> str | None:
        """Renames a result of `checkpoint_name`, making an MTP head the layer after the last."""
        return name

    def gguf_name(self, stored: str) -> str | None:
        """The same for `gguf_names`."""
        return stored

    def checkpoint_names(self) -> Names:
        return CHECKPOINT_NAMES

    def gguf_names(self) -> Names:
        return GGUF_NAMES

    def in_rope_order(self, names: Names, adjacent: Collection[str] = ()) -> Names:
        """Reorders heads for `Rope`. The `adjacent` roles are stored as adjacent pairs."""

        def order(tensor: Tensor) -> Indexes:
            index = tensor.layer or 0
            size, is_adjacent = self.head_size(index), tensor.role in adjacent
            heads = tensor.rows.source_length // size
            return rope_order(heads, size, self.rotary_size(index), is_adjacent)

        roles = *ROPE_ROLES, "query_norm", "key_norm"
        return with_changes(names, roles, lambda n: n._replace(rows=reordered(n.rows, order)))

    # The model

    def spec(self) -> ModelSpec:
        if self.hidden_size % BLOCK:
            raise UserError(f"hidden_size={self.hidden_size} is not a multiple of {BLOCK}")
        self.check_per_layer(self.layer_types)
        indexes = range(self.num_hidden_layers)
        layers = tuple(map(self.decoder_layer, indexes))
        if self.layer_types and self.layer_types != list(map(self.layer_type, indexes)):
            kinds = f"layer_types={self.layer_types!r:.60}"
            raise UserError(f"{kinds} is not supported in a {self.model_type} model")
        ends = self.embedding(), layers, self.lm_head()
        context = self.scaling.context(self.max_position_embeddings)
        return ModelSpec(self.model_type, self.hidden_size, context, *ends, mtp=self.mtp_head())

    def embedding(self) -> Embedding:
        return Embedding(self.vocab_size)

    def lm_head(self) -> LmHead:
        return LmHead(self.vocab_size, self.norm("final_norm"), self.tie_word_embeddings)

    def mtp_head(self) -> MtpHead | None:
        """The head that the config speaks of. A source without its tensors has none."""
        return None

    def decoder_layer(self, index: int) -> DecoderLayer:
        attention, ffn = self.attention(index), self.ffn(index)
        return DecoderLayer(self.sublayer("attention", attention), self.sublayer("ffn", ffn))

    def sublayer(self, name: str, layer: AnyLayer) -> Sublayer:
        """Places the norms around a layer. `name` is "attention" or "ffn"."""
        return Sublayer(layer, pre_norm=self.norm(f"{name}_norm"))

    def attention(self, index: int, **changes: Any) -> Attention:
        """`changes` replace fields of the usual layer."""
        heads = self.num_attention_heads
        usual: dict[str, Any] = {
            "heads": heads,
            "kv_heads": self.num_key_value_heads or heads,
            "head_dim": self.head_size(index),
            "scale": self.score_scale(index),
            "rope": self.rope(index),
            "window": self.window(index),
            "epsilon": self.rms_norm_eps,
        }
        layer = Attention(**usual | changes)
        if not layer.kv_heads or layer.heads % layer.kv_heads:
            raise UserError(f"{layer.kv_heads} KV heads do not divide {layer.heads} heads")
        return layer

    def ffn(self, index: int) -> AnyLayer:
        return self.mlp(self.intermediate_size)

    def rope(self, index: int) -> Rope | None:
        return self.make_rope(index, self.rope_base, self.scaling)

    def window(self, index: int) -> int | None:
        return None

    def layer_type(self, index: int) -> str:
        """What `layer_types` must say of a layer, if it is given."""
        return "sliding_attention" if self.window(index) else "full_attention"

    def head_size(self, index: int) -> int:
        size = self.head_dim or self.hidden_size // self.num_attention_heads
        if size % 2 or not 0 < size <= 1024:
            raise UserError(f"head_dim={size} is not an even number from 2 to 1024")
        return size

    def rotary_size(self, index: int) -> int:
        """How much of a head rope turns."""
        if (factor := self.scaling.partial_rotary_factor) not in (None, 1):
            raise UserError(f"partial_rotary_factor={factor} is not supported")
        return self.head_size(index)

    def score_scale(self, index: int) -> float:
        return float(self.head_size(index) ** -0.5)

    # Helpers for the above

    def norm(self, role: str) -> RmsNorm:
        return RmsNorm(role, self.rms_norm_eps)

    def make_mtp_head(self, layer: DecoderLayer) -> MtpHead:
        norms = self.norm("mtp_embedding_norm"), self.norm("mtp_hidden_norm")
        return MtpHead(*norms, layer, self.norm("mtp_final_norm"))

    def make_rope(self, index: int, base: float, scaling: RopeScaling) -> Rope:
        size = self.rotary_size(index)
        if size % 2 or not 0 < size <= self.head_size(index):
            raise UserError(f"rope cannot turn {size} of a head's {self.head_size(index)} values")
        rope = scale_rope(size, base, self.max_position_embeddings, scaling)
        if (divisors := self.hints.rope_divisors) is None:
            return rope
        if len(divisors) != len(rope.frequencies):
            raise UserError(f"{len(divisors)} rope_freqs for {len(rope.frequencies)} frequencies")
        pairs = zip(rope.frequencies, divisors, strict=True)
        return replace(rope, frequencies=tuple(each / divisor for each, divisor in pairs))

    def part_of_head(self, index: int, factor: float | None) -> int:
        """The rotary size for a `partial_rotary_factor`. That of the scaling comes first."""
        if self.scaling.partial_rotary_factor is not None:
            factor = self.scaling.partial_rotary_factor
        if factor is not None and not 0 < factor <= 1:
            raise UserError(f"partial_rotary_factor={factor} is not between 0 and 1")
        return int(self.head_size(index) * (factor or 1))

    def mlp(self, width: int | None) -> Mlp:
        if not width:
            raise UserError("there is no intermediate_size")
        if not (activation := ACTIVATIONS.get(self.hidden_act or "silu")):
            raise UserError(f"hidden_act={self.hidden_act!r:.60} is not supported")
        return Mlp(width, activation)

    def moe(self, width: int | None, experts: int, active: int, renormalize: bool = True) -> Moe:
        if active > experts:
            raise UserError(f"{active} of {experts} experts cannot be active")
        return Moe(self.mlp(width), experts, active, renormalize)

    def slides(self, index: int, by_default: bool) -> bool:
        """Whether a layer has a sliding window, in a family that reads `layer_types`."""
        return self.layer_types[index] == "sliding_attention" if self.layer_types else by_default

    def check_per_layer(self, values: list[Any] | None) -> None:
        if values is not None and len(values) != self.num_hidden_layers:
            raise UserError(f"{len(values)} of {self.num_hidden_layers} layers are described")

    @property
    def scaling(self) -> RopeScaling:
        scaling = self.rope_scaling or self.rope_parameters or RopeScaling()
        if original := self.original_max_position_embeddings:
            return replace(scaling, original_max_position_embeddings=original)
        return scaling

    @property
    def rope_base(self) -> float:
        return self.hints.rope_theta or self.scaling.rope_theta or self.rope_theta

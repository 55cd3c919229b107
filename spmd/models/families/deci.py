"""DeciLM (Nemotron-51B): each attention and each FFN has its own size, is linear, or is absent."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from spmd.errors import UserError
from spmd.models.family import Count, Family, Width
from spmd.models.gguf_keys import Keys
from spmd.models.layers.linear import Linear
from spmd.models.layers.sublayer import AnyLayer, Sublayer
from spmd.models.spec import DecoderLayer, ModelSpec
from spmd.models.tensor_names import Names, in_checkpoint, in_gguf, with_names
from spmd.models.tensors import round_up


class SubblockConfig(Struct):
    no_op: bool = False
    replace_with_linear: bool = False
    n_heads_in_group: Count | None = None
    ffn_mult: Annotated[float, Meta(gt=0, le=64)] | None = None
    width: Width | None = None  # what GGUF gives in place of ffn_mult
    window_length: None = None
    num_sink_tokens: None = None
    sparsify: None = None


class BlockConfig(Struct):
    attention: SubblockConfig = msgspec.field(default_factory=SubblockConfig)
    ffn: SubblockConfig = msgspec.field(default_factory=SubblockConfig)


class Deci(Family, kw_only=True):
    model_type = "nemotron-nas"
    gguf_architecture = "deci"

    block_configs: list[BlockConfig] | None = None
    lacks_rope_base: bool = False

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        """GGUF has an array for each size, with zeros for what is linear or absent."""
        config = super().config_from_gguf(keys) | {"lacks_rope_base": "rope.freq_base" not in keys}
        layers = msgspec.convert(config.get("num_hidden_layers"), Count)
        fields = ("num_attention_heads", "num_key_value_heads", "intermediate_size")
        given = [msgspec.convert(config.pop(field, None), int | list[int]) for field in fields]
        heads, kv_heads, widths = ([n] * layers if isinstance(n, int) else n for n in given)
        most, blocks = max(heads, default=0), []
        for count, kv_count, width in zip(heads, kv_heads, widths, strict=True):
            if kv_count and (count != most or count % kv_count):
                sizes = f"{count} heads and {kv_count} KV heads"
                raise UserError(f"a layer of {sizes} is not supported")
            attention = {"no_op": not count, "replace_with_linear": not kv_count}
            group = {"n_heads_in_group": count // kv_count} if kv_count else {}
            ffn = {"no_op": not width, "width": width or None}
            blocks.append({"attention": attention | group, "ffn": ffn})
        return config | {"num_attention_heads": most, "block_configs": blocks}

    def checkpoint_names(self) -> Names:
        return with_names(
            super().checkpoint_names(),
            attention_linear=in_checkpoint("self_attn.linear_attn.weight"),
            ffn_linear=in_checkpoint("mlp.linear_mlp.weight"),
        )

    def gguf_names(self) -> Names:
        return with_names(super().gguf_names(), attention_linear=in_gguf("attn_output.weight"))

    def spec(self) -> ModelSpec:
        if self.lacks_rope_base and not self.hints.rope_theta:
            raise UserError(
                "this early Nemotron file lacks its rope base, and a guess would ruin long "
                "prompts; give --rope-theta (500000 for Llama-3.1-Nemotron-51B)"
            )
        self.check_per_layer(self.block_configs)
        return super().spec()

    def decoder_layer(self, index: int) -> DecoderLayer:
        block = self.block_configs[index] if self.block_configs else BlockConfig()
        return DecoderLayer(
            self._subblock("attention", block.attention, index),
            self._subblock("ffn", block.ffn, index),
        )

    def _subblock(self, name: str, config: SubblockConfig, index: int) -> Sublayer | None:
        layer: AnyLayer
        if config.no_op:
            return None
        if config.replace_with_linear:
            layer = Linear(f"{name}_linear")
        elif name == "attention" and (group := config.n_heads_in_group):
            layer = self.attention(index, kv_heads=self.num_attention_heads // group)
        elif name == "attention":
            layer = self.attention(index)
        elif config.ffn_mult:
            layer = self.mlp(round_up(int(2 * config.ffn_mult * self.hidden_size / 3), 256))
        else:
            layer = self.mlp(config.width or self.intermediate_size)
        return self.sublayer(name, layer)

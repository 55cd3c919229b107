"""What a model is, whatever file it came from."""

from msgspec import Struct

from spmd.kernels.formats import BLOCK


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """Plain data that a model file stores as JSON."""


class Attention(Record, frozen=True):
    heads: int
    kv_heads: int

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.heads // self.kv_heads


class FeedForward(Record, frozen=True):
    width: int


class Layer(Record, frozen=True):
    attention: Attention
    ffn: FeedForward


class ModelSpec(Record, frozen=True):
    family: str
    hidden: int
    head_dim: int
    vocabulary: int
    context: int
    epsilon: float
    tied: bool  # whether the embedding is also the output matrix
    frequencies: tuple[float, ...]  # rope's radians per position, for pairs (i, i + head_dim / 2)
    layers: tuple[Layer, ...]

    @property
    def head_width(self) -> int:
        """A head as stored: padded with zeros to whole tiles."""
        return round_up(self.head_dim, BLOCK)


class SamplingDefaults(Record, frozen=True):
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class TextSpec(Record, frozen=True):
    """How the model reads and writes text, apart from its tokenizer.json."""

    chat_template: str | None
    named_tokens: dict[str, str]  # what templates call bos_token, eos_token and so on
    stop_ids: tuple[int, ...]
    sampling: SamplingDefaults


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step

"""What a model is, whatever file it came from."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from spmd.errors import UserError
from spmd.kernels.formats import BLOCK


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """Plain data that a model file stores as JSON."""


def _always_written(default: object) -> Any:
    """A default that stays in the JSON under `omit_defaults`.

    The first release wrote all its fields. Later ones are left out while they have their default,
    so that a model which does not use them keeps its content id.
    """
    return field(default_factory=lambda: default)


class Attention(Record, frozen=True, tag="attention"):
    heads: int
    kv_heads: int
    window: int | None = None  # how many positions a token sees, its own included

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.heads // self.kv_heads


class FeedForward(Record, frozen=True, tag="gated"):
    width: int


class Mixture(Record, frozen=True, tag="mixture"):
    width: int  # of each expert
    experts: int
    active: int
    renormalise: bool  # whether the active experts' shares are scaled to sum to 1


class Linear(Record, frozen=True, tag="linear"):
    """Half a layer that is one square matrix."""


class Layer(Record, frozen=True):
    attention: Attention | Linear | None
    ffn: FeedForward | Mixture | Linear | None


class ModelSpec(Record, frozen=True, omit_defaults=True):
    family: str
    hidden: int
    head_dim: int
    vocabulary: int
    context: int
    epsilon: float
    tied: bool  # whether the embedding is also the output matrix
    frequencies: tuple[float, ...]  # rope's radians per position, for pairs (i, i + head_dim / 2)
    layers: tuple[Layer, ...]
    attention_scale: float  # of the scores
    embedding_scale: float = _always_written(1.0)
    branch_scale: float = _always_written(1.0)  # of what each half of a layer adds to the residual
    logit_scale: float = _always_written(1.0)
    has_biases: bool = _always_written(False)  # on queries, keys and values
    has_head_norms: bool = _always_written(False)  # on queries and keys
    safe_context: int | None = None  # beyond it, a window that the source has lost may matter

    @property
    def default_context(self) -> int:
        """The longest context that is used without being asked for."""
        return self.safe_context or self.context

    @property
    def head_width(self) -> int:
        """A head as stored: padded with zeros to whole tiles."""
        return round_up(self.head_dim, BLOCK)

    @property
    def blocks(self) -> int:
        """What a pipeline is cut between: each half of each layer, and then the logits."""
        return 2 * len(self.layers) + 1

    def check_tokens(self, tokens: Sequence[int]) -> None:
        if (highest := max(tokens, default=0)) >= self.vocabulary:
            raise UserError(f"the tokenizer gave id {highest}, which the model has no row for")

    def half(self, block: int) -> Attention | FeedForward | Mixture | Linear | None:
        if block // 2 == len(self.layers):
            return None
        return self.layers[block // 2].ffn if block % 2 else self.layers[block // 2].attention


class SamplingDefaults(Record, frozen=True, omit_defaults=True):
    temperature: float = _always_written(0.7)
    top_k: int = _always_written(0)
    top_p: float = _always_written(1.0)
    min_p: float = _always_written(0.0)
    repetition_penalty: float = 1.0


class TextSpec(Record, frozen=True):
    """How the model reads and writes text, apart from its tokenizer.json."""

    chat_template: str | None
    named_tokens: dict[str, str]  # what templates call bos_token, eos_token and so on
    stop_ids: tuple[int, ...]
    sampling: SamplingDefaults


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step

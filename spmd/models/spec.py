"""What a model is, whatever file it came from."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from spmd.errors import UserError
from spmd.models.layers.base import CacheGroup
from spmd.models.layers.sublayer import Sublayer
from spmd.models.layers.vocabulary import Embedding, LmHead
from spmd.models.tensors import Tensor
from spmd.record import Record

EMBEDDING = -1  # as the index of a sublayer


class DecoderLayer(Record, frozen=True):
    attention: Sublayer | None
    ffn: Sublayer | None


class ModelSpec(Record, frozen=True, dict=True):
    """Its sublayers are numbered: 2n is layer n's attention, 2n + 1 its FFN, and the LM head is
    the last. A pipeline is cut between them, and the embedding goes with sublayer 0.
    """

    family: str
    hidden: int
    context: int
    embedding: Embedding
    layers: tuple[DecoderLayer, ...]
    lm_head: LmHead
    safe_context: int | None = None  # beyond it, a window that the source has lost may matter

    @property
    def vocabulary(self) -> int:
        return self.embedding.vocabulary

    @property
    def default_context(self) -> int:
        """The longest context that is used without being asked for."""
        return self.safe_context or self.context

    @property
    def sublayer_count(self) -> int:
        return 2 * len(self.layers) + 1

    @cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """Each kind of KV cache that its layers keep. There is always one."""
        layers = (each.attention.layer for each in self.layers if each.attention)
        groups = dict.fromkeys(each.cache_group for each in layers)
        return tuple(group for group in groups if group is not None) or (CacheGroup(),)

    @cached_property
    def is_recurrent(self) -> bool:
        return any(each.attention.layer.is_recurrent for each in self.layers if each.attention)

    def sublayer(self, index: int) -> Embedding | Sublayer | LmHead | None:
        if index in (EMBEDDING, self.sublayer_count - 1):
            return self.embedding if index == EMBEDDING else self.lm_head
        layer = self.layers[index // 2]
        return layer.ffn if index % 2 else layer.attention

    def sublayer_tensors(self, index: int) -> Iterator[Tensor]:
        sublayer = self.sublayer(index)
        for tensor in sublayer.tensors(self.hidden) if sublayer else ():
            yield tensor._replace(layer=index // 2) if isinstance(sublayer, Sublayer) else tensor

    def tensors(self) -> list[Tensor]:
        """Every tensor once, in the order in which a forward pass first reads them.

        A tied embedding is as its LM head describes it.
        """
        indexes = range(EMBEDDING, self.sublayer_count)
        return [*{t.name: t for index in indexes for t in self.sublayer_tensors(index)}.values()]

    def check_tokens(self, tokens: Sequence[int]) -> None:
        if (highest := max(tokens, default=0)) >= self.vocabulary:
            raise UserError(f"the tokenizer gave id {highest}, which the model has no row for")

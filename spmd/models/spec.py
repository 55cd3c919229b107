"""What a model is, whatever file it came from."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec import structs

from spmd.errors import UserError
from spmd.kernels.ops import Buffer
from spmd.models.layers.attention import Attention
from spmd.models.layers.base import CacheGroup
from spmd.models.layers.mtp import MtpEmbedding
from spmd.models.layers.norm import RmsNorm
from spmd.models.layers.sublayer import Sublayer
from spmd.models.layers.vocabulary import Embedding, LmHead
from spmd.models.tensors import Tensor
from spmd.record import Record

EMBEDDING = -1  # as the index of a sublayer


class DecoderLayer(Record, frozen=True):
    attention: Sublayer | None
    ffn: Sublayer | None


class MtpHead(Record, frozen=True):
    """A multi-token prediction head: one more layer, which drafts the token after the next.

    Its row at a position takes the token there and the model's final hidden state at the position
    before, which is zeros at position 0. It shares the model's embedding and output matrix.
    """

    embedding_norm: RmsNorm
    hidden_norm: RmsNorm
    layer: DecoderLayer
    final_norm: RmsNorm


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
    mtp: MtpHead | None = None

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

    @cached_property
    def mtp_spec(self) -> "MtpSpec | None":
        if not (mtp := self.mtp):
            return None
        norms = {"embedding_norm": mtp.embedding_norm, "hidden_norm": mtp.hidden_norm}
        embedding = MtpEmbedding(self.vocabulary, self.embedding.scale, None, **norms)
        parts = embedding, (mtp.layer,), structs.replace(self.lm_head, norm=mtp.final_norm)
        return MtpSpec(self.family, self.hidden, self.context, *parts, number=len(self.layers))

    @property
    def mtp_cache_group(self) -> int:
        """The group whose pages the MTP head uses, as its layer is like one of the model's."""
        assert self.mtp_spec
        return self.cache_groups.index(self.mtp_spec.cache_groups[0])

    @cached_property
    def cuts(self) -> frozenset[int]:
        """The sublayers that may start a stage. A cut never parts a layer from its KV cache."""
        spans = (range(2 * self.kv_layer(n) + 1, 2 * n + 1) for n in range(len(self.layers)))
        return frozenset(range(self.sublayer_count)).difference(*spans)

    @cached_property
    def last_caching_sublayer(self) -> int:
        """Nothing after it reaches a cache, so only the rows with wanted logits need go on."""
        return 2 * max(map(self.kv_layer, range(len(self.layers))))

    def kv_layer(self, layer: int) -> int:
        """The layer that fills the KV cache which this one reads: as a rule, itself."""
        attention = (sublayer := self.layers[layer].attention) and sublayer.layer
        shared = attention.kv_layer if isinstance(attention, Attention) else None
        return layer if shared is None else shared

    def carried(self, cut: int) -> list[Buffer]:
        """What crosses a pipeline's cut before this sublayer, beside the residual stream."""
        per_layer = self.embedding.per_layer
        return [per_layer.inputs] if per_layer and cut < self.sublayer_count - 1 else []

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

        A tied embedding is as its LM head describes it. An MTP head's own tensors come last.
        """
        indexes = range(EMBEDDING, self.sublayer_count)
        own = {t.name: t for index in indexes for t in self.sublayer_tensors(index)}
        of_head = self.mtp_spec.tensors() if self.mtp_spec else []
        return [*own.values(), *(each for each in of_head if each.name not in own)]

    def check_tokens(self, tokens: Sequence[int]) -> None:
        if (highest := max(tokens, default=0)) >= self.vocabulary:
            raise UserError(f"the tokenizer gave id {highest}, which the model has no row for")


class MtpSpec(ModelSpec, frozen=True, kw_only=True, dict=True):
    """An MTP head as a model of one layer, so that it is split, built and priced like any other."""

    number: int  # of the layer after the model's last, which its own tensors are named for

    def sublayer_tensors(self, index: int) -> Iterator[Tensor]:
        for tensor in super().sublayer_tensors(index):
            is_shared = tensor.role in ("embedding", self.lm_head.role)
            yield tensor if is_shared else tensor._replace(layer=self.number)

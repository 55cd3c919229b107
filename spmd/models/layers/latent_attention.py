"""Multi-head latent attention (MLA), whose heads all read one cached latent for each position.

The up-projections are absorbed: the keys' takes each query into the latent's space, and the
values' takes each head's result out of it. So no key or value is ever made.
"""

from collections.abc import Iterator

from spmd.kernels import ops
from spmd.kernels.formats import BLOCK
from spmd.models.builder import Builder
from spmd.models.layers.base import CacheGroup, Layer
from spmd.models.layers.norm import RmsNorm
from spmd.models.rope import Rope
from spmd.models.tensors import Axis, Sensitivity, Tensor, round_up


class LatentAttention(Layer, frozen=True, kw_only=True, tag="latent_attention"):
    heads: int
    query_rank: int | None  # if the queries too are projected down, and normalised
    kv_rank: int
    nope_dim: int  # the part of a query or a key that rope does not turn
    rope_dim: int  # the rest, where all heads have the same key
    value_dim: int
    scale: float  # of the scores, apart from the rope's gain
    rope: Rope
    epsilon: float  # of the norms after the down-projections

    @property
    def cache_group(self) -> CacheGroup:
        return CacheGroup()

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        inputs, latent = Axis.whole(hidden), Axis.whole(self.kv_rank)
        nope, values = self._by_head(self.nope_dim), self._by_head(self.value_dim)
        # Every head depends on these, and they are small.
        yield Tensor("latent", latent, inputs, Sensitivity.HIGH)
        yield Tensor("key_rope", self._turning(1)._replace(unit=0), inputs, Sensitivity.HIGH)
        if self.query_rank:
            yield Tensor("query_down", Axis.whole(self.query_rank), inputs)
            yield Tensor("query_down_norm", Axis.whole(self.query_rank))
        yield Tensor("query_nope", nope, Axis.whole(self.query_rank or hidden))
        yield Tensor("query_rope", self._turning(self.heads), Axis.whole(self.query_rank or hidden))
        yield Tensor("latent_norm", latent)
        one_head = Axis(nope.size, nope.padded)
        yield Tensor("key_up", self._by_head(self.kv_rank), one_head, Sensitivity.HIGH)
        yield Tensor("value_up", values, latent, Sensitivity.HIGH)
        yield Tensor("attention_output", Axis.of_strips(hidden), values)

    def forward(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        heads = len(b.local_units("value_up"))
        attended = b.buffer("attended", heads * self._by_head(self.value_dim).unit)
        if heads:
            latents = self._attend(b, x, heads)
            b.emit(ops.HeadMatmul(latents, b.weight("value_up"), heads, attended))
        return b.row_parallel(attended, "attention_output")

    def describe(self) -> str:
        return f"{self.heads} heads of {self.nope_dim + self.rope_dim}, latent of {self.kv_rank}"

    def _attend(self, b: Builder, x: ops.Buffer, heads: int) -> ops.Buffer:
        """Returns a mean of the latents for each of this rank's heads."""
        latent, keys = b.local(x, "latent"), b.local(x, "key_rope")
        if self.query_rank:
            x = self._normed(b, b.local(x, "query_down"), "query_down_norm")
        nope, turning = (b.column_parallel(x, role) for role in ("query_nope", "query_rope"))
        latent = self._normed(b, latent, "latent_norm")
        cache = b.kv_cache(1, self.heads, keys.width, None, self.kv_rank)
        absorbed, out = (b.buffer(name, heads * self.kv_rank) for name in ("absorbed", "latents"))
        queries = b.buffer("query", heads * cache.query_width)
        b.emit(ops.HeadMatmul(nope, b.weight("key_up"), heads, absorbed))
        b.emit(ops.RopeStore(turning, keys, latent, cache, self.rope.for_heads_of(keys.width)))
        b.emit(ops.ConcatHeads(turning, absorbed, heads, queries))
        b.emit(
            ops.Attend(queries, cache, self.heads, b.local_units("key_up").start, self.scale, out)
        )
        return out

    def _normed(self, b: Builder, x: ops.Buffer, role: str) -> ops.Buffer:
        return RmsNorm(role, self.epsilon).forward(b, x, name=role)

    def _by_head(self, size: int) -> Axis:
        return Axis(size, round_up(size, BLOCK), self.heads, round_up(size, BLOCK))

    def _turning(self, heads: int) -> Axis:
        """Each half is padded by itself, so that rope's pairs stay half a head apart."""
        width = round_up(self.rope_dim, BLOCK)
        return Axis(self.rope_dim // 2, width // 2, 2 * heads, width)

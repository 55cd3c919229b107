"""Reading the header of format version 1, which described only variants of Llama.

It recorded no layouts, so the rules of that version are kept here, apart from today's layers.
"""

from collections.abc import Iterator

import msgspec

from spmd.io.header import Header, Layout
from spmd.models.layers.attention import Attention
from spmd.models.layers.linear import Linear
from spmd.models.layers.mlp import Mlp
from spmd.models.layers.moe import Moe
from spmd.models.layers.norm import RmsNorm
from spmd.models.layers.sublayer import AnyLayer, Sublayer
from spmd.models.layers.vocabulary import Embedding, LmHead
from spmd.models.rope import Rope
from spmd.models.spec import DecoderLayer, ModelSpec
from spmd.models.tensors import Axis, round_up, tensor_name
from spmd.record import Record
from spmd.text.spec import TextSpec


class _Attention(Record, frozen=True, tag="attention"):
    heads: int
    kv_heads: int
    window: int | None


class _Gated(Record, frozen=True, tag="gated"):
    width: int


class _Mixture(Record, frozen=True, tag="mixture"):
    width: int
    experts: int
    active: int
    renormalise: bool


class _Linear(Record, frozen=True, tag="linear"):
    pass


_Half = _Attention | _Gated | _Mixture | _Linear


class _Layer(Record, frozen=True):
    attention: _Half | None
    ffn: _Half | None


class _Spec(Record, frozen=True):
    family: str
    hidden: int
    head_dim: int
    vocabulary: int
    context: int
    epsilon: float
    tied: bool
    frequencies: tuple[float, ...]
    layers: tuple[_Layer, ...]
    attention_scale: float
    embedding_scale: float
    branch_scale: float
    logit_scale: float
    has_biases: bool
    has_head_norms: bool


class _Header(Record, frozen=True):
    spec: _Spec
    text: TextSpec
    quant: str
    formats: dict[str, str]


def read_header_v1(data: bytes) -> Header:
    header = msgspec.json.decode(data, type=_Header)
    old = header.spec
    layers = tuple(
        DecoderLayer(_sublayer(old, "attention", each.attention), _sublayer(old, "ffn", each.ffn))
        for each in old.layers
    )
    embedding = Embedding(old.vocabulary, old.embedding_scale)
    lm_head = LmHead(old.vocabulary, RmsNorm("final_norm", old.epsilon), old.tied, old.logit_scale)
    spec = ModelSpec(old.family, old.hidden, old.context, embedding, layers, lm_head)
    return Header(spec, header.text, header.quant, header.formats, dict(_layouts(old)))


def _sublayer(old: _Spec, name: str, half: _Half | None) -> Sublayer | None:
    layer: AnyLayer
    match half:
        case None:
            return None
        case _Linear():
            layer = Linear(f"{name}_linear")
        case _Gated():
            layer = Mlp(half.width)
        case _Mixture():
            layer = Moe(Mlp(half.width), half.experts, half.active, half.renormalise)
        case _Attention():
            layer = Attention(
                heads=half.heads,
                kv_heads=half.kv_heads,
                head_dim=old.head_dim,
                scale=old.attention_scale,
                rope=Rope(old.frequencies),
                window=half.window,
                has_biases=old.has_biases,
                qk_norm="per_head" if old.has_head_norms else None,
                epsilon=old.epsilon,
            )
    return Sublayer(layer, RmsNorm(f"{name}_norm", old.epsilon), None, old.branch_scale)


def _layouts(old: _Spec) -> Iterator[tuple[str, Layout]]:
    """In the order of the file's checksums."""
    hidden = Axis(old.hidden, old.hidden)
    table = _plain(Axis(old.vocabulary, round_up(old.vocabulary, 16), unit=16), hidden)
    yield "embedding", table
    for index, layer in enumerate(old.layers):
        for name, half in (("attention", layer.attention), ("ffn", layer.ffn)):
            for role, layout in _half_layouts(old, name, half) if half else ():
                yield tensor_name(role, index), layout
    yield "final_norm", _plain(hidden)
    if not old.tied:
        yield "output", table


def _half_layouts(old: _Spec, name: str, half: _Half) -> Iterator[tuple[str, Layout]]:
    hidden, outputs = Axis(old.hidden, old.hidden), Axis(old.hidden, old.hidden, unit=16)
    yield f"{name}_norm", _plain(hidden)
    if isinstance(half, _Linear):
        yield f"{name}_linear", _plain(outputs, _panels(old.hidden))
    elif isinstance(half, _Gated):
        yield from ((role, _plain(_panels(half.width), hidden)) for role in ("gate", "up"))
        yield "down", _plain(outputs, _panels(half.width))
    elif isinstance(half, _Mixture):
        inner = _panels(half.width)
        yield "router", _plain(Axis(half.experts, round_up(half.experts, 16)), hidden)
        yield "expert_gate", Layout(inner, hidden, half.experts, inner.unit)
        yield "expert_up", Layout(inner, hidden, half.experts, inner.unit)
        yield "expert_down", Layout(outputs, inner, half.experts, 0)
    else:
        width = round_up(old.head_dim, 32)
        head = Axis(old.head_dim // 2, width // 2, 2)
        queries = head._replace(parts=2 * half.heads, unit=width)
        keys = queries._replace(parts=2 * half.kv_heads, group=half.heads // half.kv_heads)
        for role, rows in (("query", queries), ("key", keys), ("value", keys)):
            yield role, _plain(rows, hidden)
            if old.has_biases:
                yield f"{role}_bias", _plain(rows)
        if old.has_head_norms:
            yield from ((role, _plain(head)) for role in ("query_norm", "key_norm"))
        yield "attention_output", _plain(outputs, queries)


def _plain(rows: Axis, columns: Axis | None = None) -> Layout:
    return Layout(rows, columns, 0, 0)


def _panels(size: int) -> Axis:
    padded = round_up(size, 32)
    unit = next((n for n in (256, 128, 64) if padded % n == 0 and padded // n >= 48), 32)
    return Axis(size, padded, unit=unit)

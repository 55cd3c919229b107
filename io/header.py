"""A model file's header: the model, its text settings, and how each tensor is stored."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from math import prod
from typing import NamedTuple

from msgspec import field

from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import BLOCK, LANES, IntegerFormat
from spmd.models.spec import EMBEDDING, ModelSpec
from spmd.models.tensors import Axis, Tensor
from spmd.record import Record
from spmd.text.spec import TextSpec

SUPERS = ".supers"  # ends the name of a matrix's second dataset
AS_STORED = "as stored"  # the quant of a model that has all of its source's values


class Layout(NamedTuple):
    """The fields of a `Tensor` that decide where its bytes lie.

    Layers choose these by heuristics. A file records them, so that those can be tuned again.
    """

    rows: Axis
    columns: Axis | None
    experts: int
    interleave: int


class Header(Record, frozen=True, dict=True, omit_defaults=True):
    spec: ModelSpec
    text: TextSpec
    quant: str
    formats: dict[str, str]  # of each matrix; vectors are f32
    layouts: dict[str, Layout]  # of each tensor, in the order of the file's checksums
    # The source's type, for each matrix that was rounded again.
    rounded: dict[str, str] = field(default_factory=dict)

    @classmethod
    def new(
        cls,
        spec: ModelSpec,
        text: TextSpec,
        quant: str,
        formats: dict[str, str],
        rounded: dict[str, str] | None = None,
    ) -> "Header":
        """For a file that is about to be written, with the layouts that its layers now prefer."""
        return cls(spec, text, quant, formats, layouts_of(spec.tensors()), rounded or {})

    def describe_quant(self) -> str:
        """The quant, and how much of the model was rounded a second time."""
        if not (shares := self.rounded_shares()):
            return self.quant
        quant = f"partly {AS_STORED}" if self.quant == AS_STORED else self.quant
        parts = (f"{_percent(share)} from {name}" for name, share in shares.items())
        return f"{quant} (rounded again: {', '.join(parts)})"

    def rounded_shares(self) -> dict[str, float]:
        """The share of the weights that was rounded again from each type, the largest first."""
        rounded = self.rounded
        if self.quant == AS_STORED:  # which older files say even so; no source has this format
            rounded = {name: "other types" for name, f in self.formats.items() if f == "q6_s"}
        counts: Counter[str | None] = Counter()
        for tensor in self.tensors:
            counts[rounded.get(tensor.name)] += tensor.stacked * prod(tensor.source_shape)
        return {name: count / counts.total() for name, count in counts.most_common() if name}

    @cached_property
    def tensors(self) -> list[Tensor]:
        """Every tensor once, as this file has it."""
        every = self.mtp.tensors if self.mtp else [], *self._by_sublayer.values()
        declared = {each.name: each for own in every for each in own}
        return [declared[name] for name in self.layouts]

    @cached_property
    def mtp(self) -> "Header | None":
        """The model's MTP head, as a model of its own in the same file."""
        if not (spec := self.spec.mtp_spec):
            return None
        layouts = {each.name: self.layouts[each.name] for each in spec.tensors()}
        return Header(spec, self.text, self.quant, self.formats, layouts)

    def sublayer_tensors(self, index: int) -> list[Tensor]:
        return self._by_sublayer[index]

    @cached_property
    def _by_sublayer(self) -> dict[int, list[Tensor]]:
        return {
            index: [
                tensor._replace(**self.layouts[tensor.name]._asdict())
                for tensor in self.spec.sublayer_tensors(index)
            ]
            for index in range(EMBEDDING, self.spec.sublayer_count)
        }

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(FORMATS[name], IntegerFormat) for name in self.formats.values())

    def bytes_by_format(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for tensor in self.tensors:
            sizes[self.formats.get(tensor.name, "f32")] += self.size(tensor)
        return sizes

    def size(self, tensor: Tensor) -> int:
        return sum(map(prod, self.datasets(tensor).values()))

    def datasets(self, tensor: Tensor) -> dict[str, tuple[int, ...]]:
        """A tensor's datasets, and their shapes in bytes."""
        if tensor.columns is None:
            return {tensor.name: (4 * tensor.rows.length,)}
        format, panels = FORMATS[self.formats[tensor.name]], tensor.columns.units
        strips, tiles = tensor.stacked * tensor.rows.length // LANES, tensor.columns.length // BLOCK
        shapes = {tensor.name: (panels, strips, tiles // panels * format.tile_bytes)}
        if format.super_bytes:
            # Like the tiles, they are ordered so that a rank's share is contiguous.
            columns = -(-tiles // format.super_tiles)
            order = (columns, strips) if tensor.is_row_parallel else (strips, columns)
            shapes[tensor.name + SUPERS] = (*order, format.super_bytes)
        return dict(shapes)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def layouts_of(tensors: Iterable[Tensor]) -> dict[str, Layout]:
    return {t.name: Layout(t.rows, t.columns, t.experts, t.interleave) for t in tensors}

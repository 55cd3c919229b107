"""The sharding rule: which heads, FFN columns and vocabulary each rank holds."""

from dataclasses import dataclass

from spmd.io.mapping import Part
from spmd.io.spec import Layer, ModelSpec
from spmd.io.tensors import Split, ffn_axis, inventory, vocabulary_axis


@dataclass(frozen=True)
class Shard:
    """One rank's ranges, in each axis's units. They may be unequal or empty."""

    layers: tuple[dict[Split, range], ...]
    vocabularies: tuple[range, ...]  # of all ranks, since each must place the others' logits
    rank: int

    @property
    def vocabulary(self) -> range:
        return self.vocabularies[self.rank]

    def parts(self, spec: ModelSpec) -> list[Part]:
        """What the rank maps. Norms are held whole."""
        parts = []
        for tensor in inventory(spec):
            split = tensor.rows.split or (tensor.columns and tensor.columns.split)
            if not split:
                parts.append(Part(tensor))
            elif (
                units := self.vocabulary
                if tensor.layer is None
                else self.layers[tensor.layer][split]
            ):
                parts.append(Part(tensor, units))
        return parts


def tensor_parallel(spec: ModelSpec, rank: int, ranks: int) -> Shard:
    def share(units: int, rank: int = rank) -> range:
        return range(units * rank // ranks, units * (rank + 1) // ranks)

    def layer_share(layer: Layer) -> dict[Split, range]:
        heads, group = share(layer.attention.heads), layer.attention.group
        # A KV head whose query heads lie on several ranks is repeated on each of them.
        kv_heads = range(heads.start // group, -(-heads.stop // group)) if heads else range(0)
        columns = share(ffn_axis(layer.ffn.width).units)
        return {Split.HEADS: heads, Split.KV_HEADS: kv_heads, Split.FFN: columns}

    vocabularies = tuple(share(vocabulary_axis(spec).units, each) for each in range(ranks))
    return Shard(tuple(map(layer_share, spec.layers)), vocabularies, rank)

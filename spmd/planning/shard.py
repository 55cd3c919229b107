"""The sharding rule: which heads, FFN columns and vocabulary each rank holds."""

from dataclasses import dataclass

from spmd.io.mapping import Part
from spmd.io.spec import Attention, ModelSpec
from spmd.io.tensors import Split, inventory, layer_tensors, vocabulary_axis


@dataclass(frozen=True)
class Shard:
    """One rank's ranges, in each axis's units. They may be unequal or empty."""

    layers: tuple[dict[Split | None, range], ...]
    vocabularies: tuple[range, ...]  # of all ranks, since each must place the others' logits
    rank: int

    @property
    def vocabulary(self) -> range:
        return self.vocabularies[self.rank]

    def parts(self, spec: ModelSpec) -> list[Part]:
        """What the rank maps. Norms and routers are held whole."""
        parts = []
        for tensor in inventory(spec):
            if not (axis := tensor.split_axis):
                parts.append(Part(tensor))
            elif (
                units := self.vocabulary
                if tensor.layer is None
                else self.layers[tensor.layer][axis.split]
            ):
                parts.append(Part(tensor, units))
        return parts


def tensor_parallel(spec: ModelSpec, rank: int, ranks: int) -> Shard:
    def share(units: int, rank: int = rank) -> range:
        return range(units * rank // ranks, units * (rank + 1) // ranks)

    def layer_shares(index: int) -> dict[Split | None, range]:
        axes = (tensor.split_axis for tensor in layer_tensors(spec, index))
        shares = {axis.split: share(axis.units) for axis in axes if axis}
        if isinstance(attention := spec.layers[index].attention, Attention):
            # A KV head whose query heads lie on several ranks is repeated on each of them.
            heads, group = shares[Split.HEADS], attention.group
            shares[Split.KV_HEADS] = heads and range(heads.start // group, -(-heads.stop // group))
        return shares

    vocabularies = tuple(share(vocabulary_axis(spec).units, each) for each in range(ranks))
    return Shard(tuple(map(layer_shares, range(len(spec.layers)))), vocabularies, rank)

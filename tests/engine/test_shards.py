from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.io.model_file import Manifest
from spmd.planning.shard import tensor_parallel
from support import tiny


@pytest.mark.parametrize("name", tiny.CONFIGS)
@given(ranks=st.integers(1, 40))
def test_shards_cover_the_file_and_only_small_things_repeat(model_file, name, ranks):
    manifest = Manifest.read(Path(model_file(name, "q4")))
    ends = {name: extent.offset for name, extent in manifest.extents.items()}
    for rank in range(ranks):
        for part in tensor_parallel(manifest.spec, rank, ranks).parts(manifest.spec):
            for dataset, ((offset, size), _) in part.locate(manifest).items():
                repeats = part.units is None or "key" in dataset or "value" in dataset
                is_shared = (
                    part.tensor.columns and part.tensor.columns.split and "supers" in dataset
                )
                assert offset <= ends[dataset] if repeats or is_shared else offset == ends[dataset]
                ends[dataset] = offset + size
    assert ends == {name: sum(extent) for name, extent in manifest.extents.items()}

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.io.model_file import Manifest
from spmd.planning.shard import tensor_parallel
from support import tiny


@pytest.mark.parametrize("name", tiny.CONFIGS)
@given(ranks=st.integers(1, 40))
def test_shards_cover_the_file_and_only_norms_and_kv_heads_repeat(model_file, name, ranks):
    manifest = Manifest.read(Path(model_file(name)))
    ends = {name: extent.offset for name, extent in manifest.extents.items()}
    for rank in range(ranks):
        for part in tensor_parallel(manifest.spec, rank, ranks).parts(manifest.spec):
            (offset, size), tensor = part.locate(manifest)[0], part.tensor
            may_repeat = part.units is None or tensor.role in ("key", "value")
            assert offset <= ends[tensor.name] if may_repeat else offset == ends[tensor.name]
            ends[tensor.name] = offset + size
    assert ends == {name: sum(extent) for name, extent in manifest.extents.items()}

"""A model's weights by our names and in our order, from a source or from a model file."""

import numpy as np

from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest
from spmd.io.parts import Part


def in_source(source):
    return {
        name: np.concatenate([each.read(range(len(each.rows))) for each in matrices])
        for name, matrices in source.tensors.items()
    }


def in_file(path):
    manifest, found = Manifest.read(path), {}
    mapped = map_parts(manifest, map(Part, manifest.header.tensors))
    for tensor in manifest.header.tensors:
        stored = mapped[tensor.name].decode() if tensor.columns else mapped[tensor.name]
        places = tensor.rows.places()
        rows = [tensor.stored_row(n, row) for n in range(tensor.stacked) for row in places]
        found[tensor.name] = (
            stored[rows][:, tensor.columns.places()] if tensor.columns else stored[rows]
        )
    return found


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], name)

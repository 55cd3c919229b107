import json
import sys

import numpy as np
import pytest

from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest
from spmd.io.parts import Part
from support import jobs, tiny

# The peak of the process alone: getrusage would count what its parent held when it was forked.
REPACK_AND_PRINT_PEAK = """
from spmd.repack import main
main()
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_a_model_past_4_gib_converts_in_little_memory(tmp_path):
    small = tiny.BASE | {"hidden_size": 1088, "tie_word_embeddings": True, "dtype": "float16"}
    folder, weights = tiny.write_checkpoint(tmp_path / "source", small), tiny.weights(small)
    (folder / "config.json").write_text(json.dumps(small | {"vocab_size": 1 << 21}))
    header, end = {}, 0
    for name, shape in tiny.shapes(small | {"vocab_size": 1 << 21}).items():
        start, end = end, end + 2 * int(np.prod(shape))
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        for name, values in weights.items():  # most of the embedding stays a hole
            file.seek(8 + len(text) + header[name]["data_offsets"][1] - values.nbytes)
            file.write(values.tobytes())

    out = tmp_path / "model.h5"
    try:
        done = jobs.run(
            [sys.executable, "-c", REPACK_AND_PRINT_PEAK, folder, out, "--quant", "f16"]
        )
        assert int(done.stdout) < 500_000  # kB
        manifest = Manifest.read(out)
        embedding, *rest = manifest.header.tensors
        last_rows = Part(embedding, range(embedding.rows.units - 16, embedding.rows.units))
        held = map_parts(manifest, [last_rows, *map(Part, rest)])
        assert manifest.extents["layers.1.up"].offset > 1 << 32
        for ours, theirs in (
            ("embedding", "embed_tokens"),
            ("layers.1.up", "layers.1.mlp.up_proj"),
        ):
            np.testing.assert_array_equal(
                held[ours].decode()[-160:], weights[f"model.{theirs}.weight"][-160:]
            )
    finally:
        out.unlink(missing_ok=True)

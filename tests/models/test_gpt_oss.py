"""What test_families.py leaves of gpt-oss: MXFP4, the published files' quirks, and refusals."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from spmd.errors import UserError
from spmd.io.model_file import Manifest
from spmd.io.resolve import resolve
from spmd.io.sources.checkpoint import read_spec
from spmd.io.sources.opening import open_source
from spmd.models.families.gpt_oss import GptOss
from spmd.models.family import SourceHints
from support import cases, jobs, stored_values, tiny
from support.families.gpt_oss import AS_PUBLISHED

SHAPE = Path(__file__).parents[1] / "shapes/gpt-oss-120b"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The model's file, and a checkpoint of the same values as transposed floats."""
    folder = tmp_path_factory.mktemp("gpt-oss")
    packed = cases.write(folder / "packed", "gpt-oss", AS_PUBLISHED)
    return resolve(str(packed)), cases.write(folder / "plain", "gpt-oss", AS_PUBLISHED, True)


def test_mxfp4_experts_keep_their_values(published):
    file, plain = published
    formats = Manifest.read(file).header.formats
    assert {each for name, each in formats.items() if "expert" in name} == {"mxfp4"}
    expected = stored_values.in_source(open_source(plain))
    stored_values.assert_same(stored_values.in_file(file), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_mxfp4_experts_give_nearly_the_logits_of_floats(published, device):
    """The median, since int8 activations may send a row to other experts."""
    files = published[0], resolve(str(published[1]), "f16")
    found, expected = jobs.logits([(each, tiny.TOKENS) for each in files], ranks=3, device=device)
    assert np.median(np.abs(found - expected).max(-1)) < 0.03


def test_a_gguf_from_before_the_key_for_truncation_has_the_checkpoints_model():
    keys = json.loads((SHAPE / "gguf.json").read_text())
    del keys["rope.scaling.yarn_truncate"]
    config = GptOss.config_from_gguf(keys) | {"vocab_size": 201088}
    assert GptOss.from_config(config, SourceHints()).spec() == read_spec(SHAPE)


def test_another_alpha_is_refused(tmp_path):
    case = replace(AS_PUBLISHED, config=AS_PUBLISHED.config | {"swiglu_alpha": 1.0})
    with pytest.raises(UserError, match=r"swiglu_alpha=1\.0 is not supported"):
        open_source(cases.write(tmp_path / "model", "gpt-oss", case))

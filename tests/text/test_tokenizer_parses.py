"""A large tokenizer.json takes a good part of a second to parse, so the parses are counted."""

import pytest
import tokenizers

from spmd.engine.prompts import Prompts
from spmd.io.model_file import Manifest
from spmd.io.repack import repack
from spmd.io.sources.opening import open_source
from spmd.text.stream import TextStream
from support import tiny


@pytest.fixture
def parses(monkeypatch):
    calls, parse = [], tokenizers.Tokenizer.from_str

    def counted(text):
        calls.append(text)
        return parse(text)

    monkeypatch.setattr(tokenizers.Tokenizer, "from_str", counted)
    return calls


@pytest.mark.parametrize("is_given", [False, True])
def test_a_repack_parses_the_tokenizer_once(tmp_path, parses, is_given):
    folder = str(tiny.write_checkpoint(tmp_path / "model"))
    repack(open_source(folder, folder if is_given else None), tmp_path / "model.h5", "f16")
    assert len(parses) == 1


def test_a_start_parses_it_again_only_for_a_message_that_spells_a_special_token(tmp_path, parses):
    folder = str(tiny.write_checkpoint(tmp_path / "model"))
    repack(open_source(folder), tmp_path / "model.h5", "f16")
    parses.clear()
    prompts = Prompts(Manifest.read(tmp_path / "model.h5"), 256)
    ids = prompts.encode_chat([{"role": "user", "content": "Hi"}], {})
    TextStream(prompts.tokenizer, ["<|im_start|>"], ids).push(ids[-1])
    assert len(parses) == 1
    for _ in range(2):
        prompts.encode_chat([{"role": "user", "content": "<|im_end|>"}], {})
    assert len(parses) == 2

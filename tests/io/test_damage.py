"""Damaged files are refused quickly, by name, and without a large allocation."""

import shutil
import tracemalloc
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spmd.errors import UserError
from spmd.io.model_file import Manifest, verify
from spmd.io.sources.opening import open_source, open_text
from support import tiny
from support.dllama_files import write_m, write_t
from support.gguf_files import Kind, write_gguf

FORMATS = ["model.safetensors", "llama.gguf", "deci.gguf", "model.m", "tokens.t", "model.h5"]
FORMATS += ["qwen3.5.gguf"]
GARBAGE = st.one_of(
    st.binary(min_size=1, max_size=8),
    st.sampled_from([b"\xff" * 8, b"\0" * 8, b"\xff\xff\xff\x7f", b"\0\0\0\1", b"\0\0\x10"]),
)


@pytest.fixture(scope="module")
def files(tmp_path_factory, model_file):
    """By name: the path, how to open it, and how long its header is."""
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("damage") / "checkpoint")
    tokens = write_t(folder / "tokens.t")
    write_gguf(folder / "llama.gguf", tiny.CONFIGS["mixtral"], Kind.Q4_0)
    write_gguf(folder / "deci.gguf", tiny.CONFIGS["deci"], Kind.Q4_0)
    write_gguf(folder / "qwen3.5.gguf", tiny.CONFIGS["qwen3.5-moe"], Kind.Q4_0)
    write_m(folder / "model.m", tiny.CONFIGS["qwen3-moe"])
    shutil.copy(model_file("llama", "q4"), folder / "model.h5")
    openers = [
        (lambda path: open_source(str(path.parent)), 2100),
        (lambda path: open_source(str(path)), 7500),
        (lambda path: open_source(str(path)), 1000),
        (lambda path: open_source(str(path), str(tokens)), 128),
        (lambda path: open_text(str(path)), 400),
        (lambda path: Manifest.read(path), 16000),
        (lambda path: open_source(str(path)), 1600),
    ]
    return {name: (folder / name, *each) for name, each in zip(FORMATS, openers, strict=True)}


@contextmanager
def changed(path, change):
    whole = path.read_bytes()
    path.write_bytes(change(whole))
    try:
        yield
    finally:
        path.write_bytes(whole)


@pytest.mark.parametrize("name", FORMATS)
@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_truncated_file_is_refused(files, name, fraction, in_header):
    path, open_it, header = files[name]
    length = int(fraction * (header if in_header else path.stat().st_size - 32))
    with changed(path, lambda data: data[:length]), pytest.raises(UserError, match=name):
        open_it(path)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=150)
@given(st.randoms(use_true_random=True), GARBAGE)
def test_a_corrupt_header_is_refused_or_still_describes_a_model(files, name, random, garbage):
    path, open_it, header = files[name]
    at = random.randrange(header)
    with changed(path, lambda data: data[:at] + garbage + data[at + len(garbage) :]):
        tracemalloc.start()
        try:
            open_it(path)
        except UserError as error:
            assert str(path.parent) in str(error) and len(str(error)) < 600
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    assert peak < 50e6


@given(st.randoms(use_true_random=True))
def test_verify_catches_a_flipped_bit_in_any_tensor(files, random):
    path = files["model.h5"][0]
    name, (offset, size) = random.choice(list(Manifest.read(path).extents.items()))
    at, bit = (
        offset + random.choice([0, size - 1, random.randrange(size)]),
        1 << random.randrange(8),
    )
    verify(path)
    with (
        changed(path, lambda data: data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :]),
        pytest.raises(UserError, match=rf"model\.h5 is damaged.*\({name}\)"),
    ):
        verify(path)

"""A model's header without its weights: all that a plan needs."""

from pathlib import Path

from spmd.io.header import Header
from spmd.io.mixes import choose_formats, default_quant, formats_for
from spmd.io.model_file import Manifest
from spmd.io.sources.checkpoint import read_spec
from spmd.io.sources.hub_names import hub_name
from spmd.io.sources.paths import is_source_file
from spmd.io.sources.source import Source
from spmd.models.spec import ModelSpec
from spmd.text.spec import SamplingDefaults, TextSpec

NO_TEXT = TextSpec(None, {}, (), SamplingDefaults())


def outline(
    name: str, quant: str | None, tokenizer: str | None, rope_theta: float | None
) -> Header:
    """Returns the header that a model file has, or that a source or a bare config would get."""
    path = Path(name).expanduser()
    if on_hub := hub_name(name):
        from spmd.io.sources.hub import Snapshot  # slow to import
        from spmd.io.sources.hub_model import fetch_config, find_gguf, open_hub_model
        from spmd.io.sources.opening import open_text

        # A plan remembers no revision, which would outdate the cached repack.
        if find_gguf(snapshot := Snapshot(on_hub)):
            text = open_text(tokenizer, remember=False) if tokenizer else None
            return _header_of(open_hub_model(snapshot, text, rope_theta), quant)
        path = fetch_config(snapshot)
    if is_source_file(path):
        from spmd.io.sources.opening import open_source  # slow to import

        return _header_of(open_source(name, tokenizer, rope_theta), quant)
    if path.is_dir() or path.suffix.lower() == ".json":
        spec = read_spec(path, rope_theta)
        return with_quant(spec, quant or default_quant(spec))
    manifest = Manifest.read(path)
    manifest.check_quant(quant)
    return manifest.header


def _header_of(source: Source, quant: str | None) -> Header:
    return Header.new(source.spec, NO_TEXT, *choose_formats(source, quant))


def with_quant(spec: ModelSpec, quant: str) -> Header:
    return Header.new(spec, NO_TEXT, quant, formats_for(spec, quant))

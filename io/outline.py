"""A model's header without its weights: all that a plan needs."""

from pathlib import Path

from spmd.io.header import Header
from spmd.io.mixes import choose_formats, default_quant, formats_for
from spmd.io.model_file import Manifest
from spmd.io.sources import hub
from spmd.io.sources.checkpoint import read_spec
from spmd.io.sources.paths import is_source_file
from spmd.models.spec import ModelSpec
from spmd.text.spec import SamplingDefaults, TextSpec

NO_TEXT = TextSpec(None, {}, (), SamplingDefaults())


def outline(
    name: str, quant: str | None, tokenizer: str | None, rope_theta: float | None
) -> Header:
    """Returns the header that a model file has, or that a source or a bare config would get."""
    path = hub.download_config(name) if hub.is_hub_id(name) else Path(name).expanduser()
    if is_source_file(path):
        from spmd.io.sources.opening import open_source  # slow to import

        source = open_source(name, tokenizer, rope_theta)
        return Header.new(source.spec, NO_TEXT, *choose_formats(source, quant))
    if path.is_dir() or path.suffix.lower() == ".json":
        spec = read_spec(path, rope_theta)
        return with_quant(spec, quant or default_quant(spec))
    manifest = Manifest.read(path)
    manifest.check_quant(quant)
    return manifest.header


def with_quant(spec: ModelSpec, quant: str) -> Header:
    return Header.new(spec, NO_TEXT, quant, formats_for(spec, quant))

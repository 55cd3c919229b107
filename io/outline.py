"""A model's header without its weights: all that a plan needs."""

import logging
from pathlib import Path

from spmd.io.header import Header
from spmd.io.mixes import check_calibration, choose_formats, default_quant, formats_for
from spmd.io.model_file import Manifest
from spmd.io.sources.checkpoint import is_quantized, read_spec
from spmd.io.sources.hub_names import hub_name
from spmd.io.sources.paths import is_source_file
from spmd.models.spec import ModelSpec
from spmd.text.spec import SamplingDefaults, TextSpec

log = logging.getLogger(__name__)

NO_TEXT = TextSpec(None, {}, (), SamplingDefaults())


def outline(
    name: str,
    quant: str | None,
    tokenizer: str | None,
    rope_theta: float | None,
    lora: str | None = None,
    is_calibrated: bool = False,
) -> Header:
    """Returns the header that a model file has, or that a source or a bare config would get."""
    path = Path(name).expanduser()
    if on_hub := hub_name(name):
        from spmd.io.sources.hub import Snapshot  # slow to import
        from spmd.io.sources.hub_model import fetch_config, find_gguf

        path = find_gguf(snapshot := Snapshot(on_hub)) or fetch_config(snapshot, bool(lora))
    is_whole = path.is_dir() and (on_hub or any(path.glob("*.safetensors")))
    needs_tensors = (lora or is_quantized(path)) if is_whole else on_hub or is_source_file(path)
    if needs_tensors:
        from spmd.io.sources.opening import open_source  # slow to import

        # A plan remembers no revision, which would outdate the cached repack.
        source = open_source(name, tokenizer, rope_theta, lora, remember=False)
        choice = choose_formats(source, quant, is_calibrated)
        if is_calibrated:  # a plan for q2 needs no text
            check_calibration(source.path.name, choice, is_calibrated)
        return Header.new(source.spec, NO_TEXT, *choice)
    if path.is_dir() or path.suffix.lower() == ".json":
        spec = read_spec(path, rope_theta)
        quant = quant or default_quant(spec)
        if is_quantized(path):
            log.info("Planning for %s: only its weights show what a quantised model keeps.", quant)
        return with_quant(spec, quant)
    manifest = Manifest.read(path)
    manifest.check_quant(quant)
    return manifest.header


def with_quant(spec: ModelSpec, quant: str) -> Header:
    return Header.new(spec, NO_TEXT, quant, formats_for(spec, quant))

"""Choosing the reader for what a user has named."""

from dataclasses import replace
from pathlib import Path

from spmd.errors import UserError
from spmd.io.model_file import Provenance
from spmd.io.sources import hub
from spmd.io.sources.checkpoint import open_checkpoint
from spmd.io.sources.dllama_model import open_dllama
from spmd.io.sources.dllama_text import read_dllama_text
from spmd.io.sources.gguf_model import open_gguf
from spmd.io.sources.paths import is_source_file
from spmd.io.sources.source import Source, TextAssets
from spmd.io.sources.text_files import read_text


def open_source(name: str, tokenizer: str | None = None, rope_theta: float | None = None) -> Source:
    text = open_text(tokenizer) if tokenizer else None
    if hub.is_hub_id(name):
        path = hub.download(name)
        provenance = Provenance(name, revision=path.name)
    else:  # the rest of the path is nobody else's business
        path = _existing(name)
        provenance = Provenance(path.resolve().name)
    source = _open_path(path, text, rope_theta)
    # A parsed tokenizer is large, and a repack needs only its JSON.
    return replace(source, text=source.text._replace(parsed=None), provenance=provenance)


def _open_path(path: Path, text: TextAssets | None, rope_theta: float | None) -> Source:
    if path.is_dir():
        return open_checkpoint(path, text, rope_theta)
    if not is_source_file(path) or not path.is_file():
        raise UserError(f"{path} is not a .gguf file, a .m file or a folder with a config.json")
    return (open_dllama if path.suffix.lower() == ".m" else open_gguf)(path, text, rope_theta)


def open_text(name: str) -> TextAssets:
    path = hub.download_tokenizer(name) if hub.is_hub_id(name) else _existing(name)
    if path.is_dir():
        return read_text(path / "tokenizer.json")
    return read_dllama_text(path) if path.suffix.lower() == ".t" else read_text(path)


def _existing(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist")
    return path

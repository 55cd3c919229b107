"""Choosing the reader for what a user has named."""

from dataclasses import replace
from pathlib import Path

from spmd.errors import UserError
from spmd.io.model_file import Provenance
from spmd.io.sources import lora
from spmd.io.sources.checkpoint import open_checkpoint, refuse_adapter
from spmd.io.sources.dllama_model import open_dllama
from spmd.io.sources.dllama_text import read_dllama_text
from spmd.io.sources.gguf_model import open_gguf, read_gguf_text
from spmd.io.sources.hub import Snapshot
from spmd.io.sources.hub_model import fetch_adapter, open_hub_model, read_hub_text
from spmd.io.sources.hub_names import hub_name
from spmd.io.sources.paths import gguf_parts, source_suffix
from spmd.io.sources.source import Source, TextAssets
from spmd.io.sources.text_files import read_text


def open_source(
    name: str,
    tokenizer: str | None = None,
    rope_theta: float | None = None,
    adapter: str | None = None,
    remember: bool = True,
) -> Source:
    """Of a model on the Hub, it fetches only the small files and the headers."""
    text = open_text(tokenizer, remember) if tokenizer else None
    if on_hub := hub_name(name):
        snapshot = Snapshot(on_hub)
        source = open_hub_model(snapshot, text, rope_theta, bool(adapter))
        if remember:
            snapshot.remember()
        provenance = Provenance(str(on_hub), snapshot.commit)
    else:  # the rest of the path is nobody else's business
        if (path := _existing(name)).is_dir() and not adapter:
            refuse_adapter(path)
        source, provenance = _open_path(path, text, rope_theta), Provenance(path.resolve().name)
    if adapter:
        folder, label = _find_adapter(adapter, remember)
        source = lora.merge_adapter(source, folder)
        provenance = provenance._replace(adapter=f"{label} ({lora.digest(folder)})")
    # A parsed tokenizer is large, and a repack needs only its JSON.
    return replace(source, text=source.text._replace(parsed=None), provenance=provenance)


def _open_path(path: Path, text: TextAssets | None, rope_theta: float | None) -> Source:
    if path.is_dir():
        return open_checkpoint(path, text, rope_theta)
    if not (suffix := source_suffix(path)) or not path.is_file():
        raise UserError(f"{path} is not a .gguf file, a .m file or a folder with a config.json")
    if suffix == ".m":
        return open_dllama(path, text, rope_theta)
    return open_gguf(path, text, rope_theta)


def open_text(name: str, remember: bool = True) -> TextAssets:
    if on_hub := hub_name(name):
        text = read_hub_text(snapshot := Snapshot(on_hub))
        if remember:
            snapshot.remember()
        return text
    if (path := _existing(name)).is_dir():
        return read_text(path / "tokenizer.json")
    if source_suffix(path) == ".gguf":
        return read_gguf_text(gguf_parts(path)[0])
    return read_dllama_text(path) if path.suffix.lower() == ".t" else read_text(path)


def _find_adapter(name: str, remember: bool) -> tuple[Path, str]:
    """Returns its folder, and what a model file calls it."""
    if not (on_hub := hub_name(name)):
        return (folder := _existing(name)), folder.resolve().name
    folder = fetch_adapter(snapshot := Snapshot(on_hub))
    if remember:
        snapshot.remember()
    return folder, str(on_hub)


def _existing(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist")
    return path

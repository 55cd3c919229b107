"""A model on the Hub, opened from its small files and the headers of its large ones."""

from pathlib import Path

from spmd.errors import UserError
from spmd.io.sources import lora
from spmd.io.sources.checkpoint import INDEX, MODELOPT_CONFIG, open_checkpoint, refuse_adapter
from spmd.io.sources.gguf_choice import DEFAULT_QUANTS, choose_gguf
from spmd.io.sources.gguf_model import open_gguf, read_gguf_text
from spmd.io.sources.hub import Snapshot
from spmd.io.sources.paths import gguf_parts
from spmd.io.sources.source import Source, TextAssets
from spmd.io.sources.text_files import TEXT_FILES, TIKTOKEN, read_text

CONFIG, TOKENIZER = "config.json", "tokenizer.json"


def open_hub_model(
    snapshot: Snapshot, text: TextAssets | None, rope_theta: float | None, has_lora: bool
) -> Source:
    if path := find_gguf(snapshot):
        return open_gguf(path, text, rope_theta, snapshot.locate)
    index = [] if "model.safetensors" in snapshot.files else [INDEX]
    folder = fetch_config(snapshot, has_lora, *index, *TEXT_FILES)
    return open_checkpoint(folder, text, rope_theta, snapshot.locate)


def read_hub_text(snapshot: Snapshot) -> TextAssets:
    name = next((each for each in (TOKENIZER, TIKTOKEN) if each in snapshot.files), TOKENIZER)
    is_plain = name in snapshot.files and not _names_gguf(snapshot)
    if not is_plain and (path := find_gguf(snapshot)):
        return read_gguf_text(snapshot.locate(gguf_parts(path)[0]))
    snapshot.locate(snapshot.folder / name)
    return read_text(snapshot.fetch([CONFIG, *TEXT_FILES]) / TOKENIZER)


def fetch_config(snapshot: Snapshot, has_lora: bool, *others: str) -> Path:
    """Returns a checkpoint's folder."""
    folder = snapshot.fetch([CONFIG, MODELOPT_CONFIG, lora.CONFIG, *others])
    if not has_lora:
        refuse_adapter(folder)
    snapshot.locate(folder / CONFIG)
    return folder


def fetch_adapter(snapshot: Snapshot) -> Path:
    """Returns its folder. The config is checked before the weights are fetched."""
    snapshot.locate(snapshot.folder / lora.CONFIG)
    lora.read_config(snapshot.fetch([lora.CONFIG]))
    return snapshot.fetch([lora.WEIGHTS])


def find_gguf(snapshot: Snapshot) -> Path | None:
    """Returns None for a checkpoint. Repositories of GGUF files often have a config too."""
    name, suffixes = snapshot.name, {Path(file).suffix.lower() for file in snapshot.files}
    is_checkpoint = ".gguf" not in suffixes or (
        ".safetensors" in suffixes and CONFIG in snapshot.files
    )
    if is_checkpoint and not _names_gguf(snapshot):
        return None
    if ".gguf" not in suffixes and name.path:
        snapshot.locate(snapshot.folder / name.path)
        raise UserError(f"{name} is no GGUF file; download it, and give its path")
    try:
        file = choose_gguf(name, snapshot.files)
    except UserError:
        snapshot.check_reachable()
        raise
    if not (name.quant or name.path or DEFAULT_QUANTS[0] in file.upper()):
        snapshot.check_reachable()  # the Hub may have a better default than the cache
    return snapshot.folder / file


def _names_gguf(snapshot: Snapshot) -> bool:
    """The URL of one of a checkpoint's files stands for the checkpoint."""
    _, _, quant, path = snapshot.name
    if path and path in snapshot.files and "/" not in path:
        return not path.endswith((".json", ".safetensors"))
    return bool(quant or path)

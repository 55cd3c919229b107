"""From what a user calls a model to a model file, repacking into the cache when needed."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from spmd.io.errors import UserError
from spmd.io.model_file import FORMAT_VERSION
from spmd.io.sources import hub

if TYPE_CHECKING:
    from spmd.io.sources.source import Source

DEFAULT_QUANT = "q8_0"


def cache_folder() -> Path:
    return Path(os.environ.get("SPMD_CACHE") or platformdirs.user_cache_dir("spmd")).expanduser()


def open_source(name: str) -> "Source":
    from spmd.io.sources.checkpoint import Checkpoint  # a warm start needs no source reader

    path = hub.download(name) if hub.is_hub_id(name) else Path(name).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if not path.is_dir():
        raise UserError(f"{path} is not a checkpoint folder; give the one that holds config.json")
    return Checkpoint(path)


def resolve(name: str, quant: str | None) -> Path:
    """The model file for a path or a hub id."""
    path = Path(name).expanduser()
    if not hub.is_hub_id(name) and not path.is_dir():
        return path
    quant = quant or DEFAULT_QUANT
    if not _cached(name, quant).exists():
        from spmd.io.repack import repack

        source = open_source(name)  # may download, and so learn the revision
        repack(source, _cached(name, quant), quant)
    return _cached(name, quant)


def _cached(name: str, quant: str) -> Path:
    path, state = Path(name).expanduser(), object()
    if hub.is_hub_id(name):
        state = (name, hub.cached_revision(name))
    else:
        path = path.resolve()
        files = [file for file in sorted(path.iterdir()) if file.is_file()]
        state = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    key = hashlib.sha256(repr((state, FORMAT_VERSION)).encode()).hexdigest()[:12]
    return cache_folder() / "models" / f"{path.name}-{quant}-{key}.h5"

"""From what a user calls a model to a model file, repacking into the cache when needed."""

import hashlib
from pathlib import Path

from spmd.io.cache_folder import cache_folder
from spmd.io.errors import UserError
from spmd.io.model_file import FORMAT_VERSION
from spmd.io.sources import hub
from spmd.io.sources.paths import is_source_file, source_files


def resolve(
    name: str,
    quant: str | None = None,
    tokenizer: str | None = None,
    rope_theta: float | None = None,
) -> Path:
    """The model file for a path or a hub id."""
    path = Path(name).expanduser()
    if not (hub.is_hub_id(name) or path.is_dir() or is_source_file(path)):
        if tokenizer or rope_theta:
            raise UserError(f"--tokenizer and --rope-theta are for repacking, and {path} is done")
        return path

    def cached() -> Path:
        state = (_state(name), tokenizer and _state(tokenizer), rope_theta, FORMAT_VERSION)
        key = hashlib.sha256(repr(state).encode()).hexdigest()[:12]
        label = "-".join(filter(None, [path.resolve().name[:100], quant, key]))
        return cache_folder("models") / f"{label}.h5"

    if not cached().exists():
        from spmd.io.repack import repack  # a warm start needs neither
        from spmd.io.sources.opening import open_source

        source = open_source(name, tokenizer, rope_theta)  # may download, and so learn the revision
        repack(source, cached(), quant)
    return cached()


def _state(name: str) -> object:
    """What changes when a source does."""
    if hub.is_hub_id(name):
        return name, hub.cached_revision(name)
    files = source_files(Path(name).expanduser().absolute())
    return (
        name
        if not files
        else [(f.resolve(), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    )

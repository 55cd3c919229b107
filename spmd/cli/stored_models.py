"""`spmd models`"""

import re
import shutil
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from spmd.cli.command import command
from spmd.errors import UserError
from spmd.io.cache_folder import cache_folder

KEYS = re.compile(r"(-[0-9a-f]{12})+(-v[\d.]+)?$")  # that end the name of a cached repack

app = command("spmd models", "List or remove the models in this host's caches.")
app.usage = "Usage: spmd models COMMAND"


class Entry(NamedTuple):
    name: str
    kind: str
    source: str | None  # the Hub's repository, if it is from one
    size: int
    path: Path

    def is_called(self, name: str) -> bool:
        names = self.name, self.source or self.name, self.path.name
        return name.lower() in map(str.lower, names)


@app.command(name="list")
def list_models(*, json: bool = False) -> None:
    """List spmd's repacked models, and the downloads in Hugging Face's cache.

    Parameters
    ----------
    json
        Print one JSON object in place of text.
    """
    from json import dumps

    from spmd.cli.display import print_table

    entries = _entries()
    if json:
        print(dumps({"models": [each._asdict() for each in entries]}, default=str))
    else:
        rows = (
            [each.name, each.kind, f"{each.size / 1e6:,.0f}", each.source or ""] for each in entries
        )
        print_table(("name", "kind", "MB", "source"), rows, sys.stdout)


@app.command
def remove(name: str, /) -> None:
    """Remove a model. Other tools share Hugging Face's cache, and would download it again.

    Parameters
    ----------
    name
        A name from the list. OWNER/REPO removes its download and every repack of it.
    """
    if not (found := [each for each in _entries() if each.is_called(name)]):
        raise UserError(f"there is no model {name!r:.100}; `spmd models list` has their names")
    for each in found:
        shutil.rmtree(each.path) if each.path.is_dir() else each.path.unlink()
        print(f"Removed {each.path} ({each.size / 1e6:,.0f} MB).")


def _entries() -> list[Entry]:
    from huggingface_hub import CacheNotFound, scan_cache_dir

    labels = {path: KEYS.sub("", path.stem) for path in cache_folder("models").glob("*.h5")}
    counts, entries = Counter(map(str.lower, labels.values())), []
    for path, label in labels.items():
        name = label if counts[label.lower()] == 1 else path.stem
        entries.append(Entry(name, "repack", _source(path), path.stat().st_size, path))
    with suppress(CacheNotFound):
        entries += (
            Entry(repo.repo_id, "download", repo.repo_id, repo.size_on_disk, repo.repo_path)
            for repo in scan_cache_dir().repos
            if repo.repo_type == "model"
        )
    return sorted(entries, key=lambda each: (each.source or "", each.kind, each.name))


def _source(path: Path) -> str | None:
    from spmd.io.model_file import Manifest
    from spmd.io.sources.hub_names import hub_name

    with suppress(UserError):  # a damaged file can still be removed by its name
        source, revision, _ = Manifest.read(path).provenance
        if source and revision and (on_hub := hub_name(source)):
            return on_hub.repo
    return None

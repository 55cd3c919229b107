"""Listing and clearing each host's cache."""

import json
import sys
from pathlib import Path
from typing import Any

from spmd.cli.display import print_table
from spmd.distributed.world import World, printable
from spmd.io.cache_folder import cache_folder
from spmd.io.shard_file import shards_folder

SMALL_KINDS = "kernels", "devices", "speeds", "links", "tuning", "verified", "revisions"
SUFFIXES = ".o", ".clbin", ".json"  # of the files that spmd writes in those folders


def report_cache(world: World, cleared: str | None, as_json: bool) -> None:
    """Deletes the files of kind `cleared`, and lists the rest. All ranks call this together."""
    is_host_leader = world.neighbours.rank == 0
    with world.together():
        for kind, files in _entries() if is_host_leader else ():
            if cleared in (kind, "all"):
                for file in files:
                    file.unlink(missing_ok=True)
    with world.together():
        own: list[dict[str, Any]] = [
            {
                "host": world.host,
                "kind": kind,
                "bytes": size,
                "path": printable(str(_name(kind, files))),
            }
            for kind, files in (_entries() if is_host_leader else ())
            if (size := sum(file.stat().st_blocks * 512 for file in files if file.exists()))
        ]
    entries = [entry for each in world.collect(own, list[dict[str, Any]]) for entry in each]
    if world.is_root and as_json:
        print(json.dumps({"cache": entries}), flush=True)
    elif world.is_root:
        rows = ([e["host"], e["kind"], f"{e['bytes'] / 1e6:.1f}", e["path"]] for e in entries)
        print_table(("host", "kind", "MB", "path"), rows, sys.stdout)


def _entries() -> list[tuple[str, list[Path]]]:
    shards, models = shards_folder().glob("*.shard"), cache_folder("models").glob("*.h5")
    unfinished = cache_folder("models").glob(".*.h5.partial")
    small = {
        kind: [f for f in cache_folder(kind).glob("*") if f.suffix in SUFFIXES]
        for kind in SMALL_KINDS
    }
    return [
        *(("models", [path]) for path in sorted(models)),
        *(("models", [path, path.with_suffix(".journal")]) for path in sorted(unfinished)),
        *(("shards", [path, path.with_suffix(".held")]) for path in sorted(shards)),
        *small.items(),
    ]


def _name(kind: str, files: list[Path]) -> Path:
    return cache_folder(kind) if kind in SMALL_KINDS else files[0]

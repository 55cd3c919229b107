"""Identifies the installed version of spmd."""

import os
from importlib.metadata import version
from pathlib import Path

import xxhash


def exact_release() -> str:
    """Returns the version and a digest of the code, since different commits share a version."""
    digest = xxhash.xxh3_64()
    for folder, folders, names in os.walk(Path(__file__).parent, followlinks=True):
        folders.sort()
        for name in sorted(name for name in names if name.endswith((".py", ".cl"))):
            digest.update(Path(folder, name).read_bytes())
    return f"{version('spmd')}+{digest.hexdigest()[:8]}"

"""Which spmd this is."""

import os
from importlib.metadata import version
from pathlib import Path

import xxhash


def exact_release() -> str:
    """With a digest of the code, since checkouts of different commits can carry one version."""
    digest = xxhash.xxh3_64()
    for folder, folders, names in os.walk(Path(__file__).parent, followlinks=True):
        folders.sort()
        for name in sorted(name for name in names if name.endswith((".py", ".cl"))):
            digest.update(Path(folder, name).read_bytes())
    return f"{version('spmd')}+{digest.hexdigest()[:8]}"

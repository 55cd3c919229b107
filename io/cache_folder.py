"""Where repacked models and compiled kernels are kept."""

import os
from pathlib import Path

import platformdirs


def cache_folder(kind: str) -> Path:
    root = os.environ.get("SPMD_CACHE") or platformdirs.user_cache_dir("spmd")
    return Path(root).expanduser() / kind

"""Models on the Hugging Face Hub."""

import re
from pathlib import Path

from spmd.errors import UserError


def is_hub_id(name: str) -> bool:
    """Whether it has the form `owner/model`, and does not look like a path to a missing file."""
    path = Path(name)
    return bool(
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
        and not path.parent.exists()
        and path.suffix.lower() not in (".h5", ".gguf", ".safetensors", ".m", ".t", ".json")
    )


def cached_revision(repo: str) -> str | None:
    """The commit that was last downloaded. Asks no server, so a warm start works offline."""
    from huggingface_hub.constants import HF_HUB_CACHE

    ref = Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "refs", "main")
    return ref.read_text().strip() if ref.exists() else None


def download(repo: str) -> Path:
    """Returns the checkpoint's folder, named after its commit. The config is checked first."""
    from spmd.io.sources.checkpoint import (
        ADAPTER_CONFIG,
        INDEX,
        needed_files,
        refuse_adapter,
    )
    from spmd.io.sources.text_files import TEXT_FILES

    folder = _fetch(repo, ["config.json", INDEX, ADAPTER_CONFIG, *TEXT_FILES])
    refuse_adapter(folder)
    if not (folder / "config.json").exists():
        raise UserError(f"{repo} has no config.json; for a GGUF model, download one file of it")
    return _fetch(repo, needed_files(folder), revision=folder.name)


def download_config(repo: str) -> Path:
    return _fetch(repo, ["config.json"])


def download_tokenizer(repo: str) -> Path:
    from spmd.io.sources.text_files import TEXT_FILES

    return _fetch(repo, ["config.json", *TEXT_FILES])


def _fetch(repo: str, names: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=names))
    except errors.GatedRepoError:
        raise UserError(f"{repo} is gated: accept its terms, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise UserError(f"{repo} is neither a path here nor a model on the Hub") from None
    except Exception as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{repo} is no path here, and could not be downloaded: {cause}") from error

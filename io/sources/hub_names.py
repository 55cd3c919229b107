"""The ways to name a model on the Hub. Light to import, since every start asks."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from spmd.errors import UserError

REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
REVISION = r"(?P<revision>refs/(?:pr|convert)/[\w.-]+|\w[\w.+-]*)"
QUANT = r"(?::(?P<quant>\w[\w.+-]*))"
NAMES = (
    rf"{REPO}(?:@{REVISION})?(?:{QUANT}|/(?P<path>[^@]+\.gguf))?",
    rf"{REPO}(?:{QUANT}|/(?P<path>.+\.gguf))?@(?P<revision>\w[\w./+-]*)",
)
PAGE = rf"{REPO}/(?:tree|blob|resolve)/{REVISION}(?:/(?P<path>.+))?"
SITE = r"hf://(?:models/)?|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/"
LOCAL_SUFFIXES = (".h5", ".gguf", ".safetensors", ".m", ".t", ".json")


class HubName(NamedTuple):
    repo: str
    revision: str = "main"
    quant: str | None = None
    path: str | None = None  # of a file or a folder in the repository

    def __str__(self) -> str:
        """One spelling for all that name the same model."""
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return self.repo + (f":{self.quant}" if self.quant else self._subpath) + revision

    @property
    def label(self) -> str:
        """A short name, for a server's model and for files."""
        name = Path(self.repo + self._subpath).name
        return f"{name}:{self.quant}" if self.quant else name

    @property
    def _subpath(self) -> str:
        return f"/{self.path}" if self.path else ""


def hub_name(name: str) -> HubName | None:
    """Returns None for a path, and for what looks like the path of a missing file."""
    if os.path.lexists(name):
        return None
    mirror = re.escape(os.environ.get("HF_ENDPOINT", "hf:/").rstrip("/"))
    if url := re.match(rf"(?:{SITE}|{mirror}/)([^?#]*)", name, re.IGNORECASE):
        rest = unquote(url[1]).rstrip("/")
        if rest.startswith(("datasets/", "spaces/")) or not (found := _match(rest, PAGE, *NAMES)):
            raise UserError(f"{name} is not the URL of a model or of one of its files")
        return found
    if re.match(r"\w+://", name):
        raise UserError(f"{name} is not on the Hugging Face Hub; download it, and give its path")
    if not (found := _match(name, *NAMES)):
        return None
    owner, repo = map(Path, found.repo.split("/"))
    is_marked = "@" in name or ":" in name
    looks_local = owner.exists() or repo.suffix.lower() in LOCAL_SUFFIXES
    return found if is_marked or not looks_local else None


def _match(text: str, *patterns: str) -> HubName | None:
    for pattern in patterns:
        if (match := re.fullmatch(pattern, text, re.IGNORECASE)) and ".." not in text.split("/"):
            parts = match.groupdict()
            quant = (parts.get("quant") or "LATEST").upper()  # Ollama's name for the default
            revision = parts["revision"] or "main"
            return HubName(
                parts["repo"], revision, None if quant == "LATEST" else quant, parts["path"]
            )
    return None

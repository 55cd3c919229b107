"""Which files make up a local source. Light to import, since every start asks."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Protocol

READ_SUFFIXES = (".json", ".jinja", ".safetensors", ".gguf", ".model")
TEMPLATE_FOLDER = "additional_chat_templates"
MAGICS = {b"GGUF": ".gguf", b"\xcd\xab\x00\x0a": ".m"}


class SourceFile(Protocol):
    """A Path, or a file on the Hub."""

    @property
    def name(self) -> str: ...

    def open(self, mode: Literal["rb"], /) -> Any:
        """Returns a context manager that has `read`, `readinto` and `seek`."""


type Locate = Callable[[Path], SourceFile]  # finds a file that may not have been downloaded


def source_suffix(path: Path) -> str | None:
    """Returns .gguf or .m for such a file. Ollama's have no suffix, so the first bytes count."""
    if (suffix := path.suffix.lower()) in MAGICS.values():
        return suffix
    with suppress(OSError):
        if path.is_file():  # reading a pipe would wait
            with path.open("rb") as file:
                return MAGICS.get(file.read(4))
    return None


def is_source_file(path: Path) -> bool:
    return source_suffix(path) is not None


def gguf_parts(path: Path) -> list[Path]:
    """All parts of a split file, given any one of them."""
    if not (split := re.fullmatch(r"(.*)-\d{5}(-of-(\d{5})\.gguf)", path.name, re.IGNORECASE)):
        return [path]
    return [path.with_name(f"{split[1]}-{n + 1:05}{split[2]}") for n in range(int(split[3]) or 1)]


def source_files(path: Path) -> list[Path]:
    """Returns the existing files that a conversion of this source would read."""
    if path.suffix.lower() == ".json":  # a tokenizer, which is read with its companions
        return source_files(path.parent)
    files = sorted(path.iterdir()) if path.is_dir() else gguf_parts(path)
    files += sorted((path / TEMPLATE_FOLDER).glob("*.jinja"))
    # Results or a model file that the user keeps in the folder are no change to the source.
    return [f for f in files if f.is_file() and (f == path or f.suffix.lower() in READ_SUFFIXES)]

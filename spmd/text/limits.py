"""The limits on any text from a user."""

from pathlib import Path

from spmd.errors import UserError, reading

MAX_CHARACTERS = 1 << 24


def check_text(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"a text may have at most {MAX_CHARACTERS} characters")
    try:
        text.encode()
    except UnicodeError:
        raise UserError("the prompt is not UTF-8 text") from None


def read_text_file(path: Path) -> str:
    with reading(path, "UTF-8 text file"), path.open(encoding="utf-8-sig") as file:
        text: str = file.read(MAX_CHARACTERS + 1)
    check_text(text)
    return text

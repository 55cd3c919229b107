"""Writing to a name that the user has typed, without losing a file that was there."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

from spmd.errors import UserError

MAX_OPENING_BYTES = 1 << 20  # how much of a file is searched for its mark


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Reports a failure to write as a problem with the file."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None


def json_mark(format: str) -> bytes:
    """Returns the mark of a JSON object whose first key, "format", has this value."""
    return rb'\A(\xef\xbb\xbf)?\s*\{\s*"format"\s*:\s*"%s"' % format.encode()


def check_replaceable(path: Path, mark: bytes, what: str) -> None:
    """Refuses an existing file, unless it is empty or the pattern `mark` shows it to be ours."""
    with writing_to(path):
        if not path.exists() or path.samefile(os.devnull):
            return
        if path.is_file():
            with path.open("rb") as file:
                opening = file.read(MAX_OPENING_BYTES)
            if not opening or re.search(mark, opening, re.DOTALL):
                return
    raise UserError(f"{path} exists and is not a {what} that spmd wrote; choose another name")


def check_own_file(path: Path, mark: bytes, what: str) -> None:
    """Checks that the file may be replaced, and that it can be written."""
    check_replaceable(path, mark, what)
    with writing_to(path):
        path.open("ab").close()


def replace_own_file(path: Path, content: bytes, mark: bytes, what: str) -> None:
    check_replaceable(path, mark, what)
    with writing_to(path):
        path.write_bytes(content)


def check_distinct(paths: Mapping[str, Path | None]) -> None:
    """Refuses two names for one file, even if it does not exist yet. The keys describe them."""
    given = [(name, path) for name, path in paths.items() if path]
    for (one_name, one), (other_name, other) in combinations(given, 2):
        is_linked = one.exists() and other.exists() and one.samefile(other)
        if is_linked or os.path.realpath(one) == os.path.realpath(other):
            raise UserError(f"{other_name} is the same file as {one_name}; choose another name")

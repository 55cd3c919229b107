"""Writing to a name that the user has typed, without losing a file that was there."""

from pathlib import Path

from spmd.io.errors import UserError


def check_own_file(path: Path, mark: bytes, what: str) -> None:
    """It must be writable; and new, empty, or of the kind that has `mark` near its start."""
    try:
        with path.open("a+b") as file:
            file.seek(0)
            opening = file.read(512)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None
    if opening and mark not in opening:
        raise UserError(f"{path} exists and is not a {what}; choose another name")


def replace_own_file(path: Path, content: bytes, mark: bytes, what: str) -> None:
    check_own_file(path, mark, what)
    path.write_bytes(content)

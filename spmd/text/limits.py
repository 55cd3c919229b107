"""The limits on any text from a user."""

from spmd.errors import UserError

MAX_CHARACTERS = 1 << 24


def check_text(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"a text may have at most {MAX_CHARACTERS} characters")
    try:
        text.encode()
    except UnicodeError:
        raise UserError("the prompt is not UTF-8 text") from None

"""What any text from a user must be."""

from spmd.io.errors import UserError

MOST_CHARACTERS = 1 << 24


def check_text(text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"a text may have at most {MOST_CHARACTERS} characters")
    try:
        text.encode()
    except UnicodeError:
        raise UserError("the prompt is not UTF-8 text") from None

"""The one exception that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A problem that the user can fix. Its message names the cause and the fix."""


class TooLongError(UserError):
    """A prompt that the context cannot hold."""


class DownloadError(UserError):
    """A download has failed, for a reason that a later run may find gone."""


@contextmanager
def reading(path: object, what: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns an error in reading or parsing the file into a UserError that names it."""
    caught: tuple[type[Exception], ...] = (OSError, ValueError, RecursionError, *errors)
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path} does not exist") from None
    except PermissionError:
        raise UserError(f"{path} is not readable by this user") from None
    except caught as error:
        raise UserError(f"{path} is not a valid {what}: {error}") from error


@contextmanager
def about(path: object, what: str) -> Iterator[None]:
    """As `reading`, and also puts the file's name before the message of any UserError."""
    with reading(path, what):
        try:
            yield
        except UserError as error:
            raise UserError(f"{path}: {error}") from None

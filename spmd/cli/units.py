"""Sizes as people type them."""

import re
from collections.abc import Sequence
from typing import Annotated

from cyclopts import Parameter, Token


def parse_size(text: str) -> int:
    """K, M, G and T are powers of 1024, with or without a B or iB."""
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d*)?) *([kmgt]?)i?b?", text.strip().lower())):
        raise ValueError(f"{text!r} is not a size such as 512M or 8G.")
    return int(float(match[1]) * 1024 ** "_kmgt".index(match[2] or "_"))


def _size(_: object, tokens: Sequence[Token]) -> int:
    return parse_size(tokens[0].value)


Size = Annotated[int, Parameter(converter=_size)]

"""Sizes and link speeds as people type them."""

import re

NUMBER = r"(\d{1,15}(?:\.\d*)?) *"


def parse_size(text: str) -> int:
    """Returns bytes. K, M, G and T are powers of 1024, with or without a B or iB."""
    if not (match := re.fullmatch(NUMBER + "([kmgt]?)i?b?", text.strip().lower())):
        raise ValueError(f"{text!r} is not a size such as 512M or 8G.")
    return int(float(match[1]) * 1024 ** "_kmgt".index(match[2] or "_"))


def parse_memory(text: str) -> int:
    """As `parse_size`, but a small number with no unit cannot have been meant as bytes."""
    if (size := parse_size(text)) < 1 << 20 and not text.strip()[-1].isalpha():
        raise ValueError(f"the memory {text!r} needs a unit, as in {text.strip()}G.")
    return size


def parse_link(text: str) -> float:
    """Returns bits per second."""
    match = re.fullmatch(NUMBER + "([kmg])(?:bit(?:/s)?|bps|be)?", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a link speed such as 100mbit or 2.5gbit.")
    return float(match[1]) * 1000.0 ** (1 + "kmg".index(match[2]))


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"

"""Finding the id of a request whose line is not valid JSON."""

import re

import msgspec

STRING = rb""""(?:[^"\\]|\\.)*+"|'[^'\\]*+'"""  # single quotes come from printing a Python dict
# A number counts only if something follows it, since the line may be cut within its digits.
ID = rb"""(?:"(?:custom_)?id"|'(?:custom_)?id'|\bid)\s*+:\s*+(?P<id>%s|-?\d++(?=[\s,}]))""" % STRING
TOKEN = re.compile(rb'%s|%s|(?P<open>[\[{])|(?P<close>[\]}])|(?P<unclosed>".*)' % (ID, STRING))
LAST_ID = re.compile(rb",\s*+%s\s*+\}\Z" % ID)
MAX_TAIL_BYTES = 1024  # how far back to search for an id that ends the line


def recover_id(line: bytes) -> str | int | None:
    """Returns the id or custom_id of the line's outermost object, if one can be read."""
    depth = 0
    for token in TOKEN.finditer(line):
        depth += bool(token["open"]) - bool(token["close"])
        if token["id"] and depth == 1:
            return _decode(token["id"])
        # After a stray quote, strings cannot be told from the rest. The line's end still can.
        if token["unclosed"] and (last := LAST_ID.search(line[-MAX_TAIL_BYTES:])):
            return _decode(last["id"])
    return None


def _decode(text: bytes) -> str | int | None:
    try:
        id: str | int = text[1:-1].decode() if text[:1] == b"'" else msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        return None
    return id

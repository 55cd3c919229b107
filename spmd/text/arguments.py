"""The JSON of a tool call's arguments, and the types of values that a model writes as raw text."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from spmd.errors import UserError
from spmd.text.schemas import TYPES, Schema, SchemaExpander, property_schema, type_of

MAX_DEPTH = 64  # of arguments, which a chat template recurses into when they are sent back
MAX_SCALAR = 40  # characters; where a string is allowed, a longer text is no number
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
BRACKETS = {"array": "[", "object": "{"}


class ValueType:
    """Reads a text as a value of one of the allowed types. Any other text is a string."""

    def __init__(self, allowed: Sequence[Schema]) -> None:
        self._strings = [each for each in allowed if each["type"] == "string"]
        self._others = [each for each in allowed if each["type"] != "string"]
        self._brackets = {BRACKETS.get(each["type"]) for each in allowed}

    def is_string(self, start: str) -> bool:
        """Returns whether every text that starts so is a string."""
        is_long = len(start) > MAX_SCALAR and start[0] not in self._brackets
        return not self._others or (bool(self._strings) and is_long)

    def to_json(self, text: str) -> str:
        is_listed = any(text in each.get("enum", ()) for each in self._strings)
        bare = text.strip()
        if is_listed or self.is_string(text) or (self._strings and bare != text):
            return quoted(text)
        bare = PYTHON_LITERALS.get(bare, bare)
        try:
            value = msgspec.json.decode(bare)
        except (msgspec.DecodeError, RecursionError):
            return quoted(text)
        matching = [each for each in self._others if each["type"] == type_of(value)]
        if self._strings:
            matching = [each for each in matching if value in each.get("enum", [value])]
        return bare if matching and _is_shallow([value]) else quoted(text)


STRING = ValueType([])
ANY = ValueType([{"type": each} for each in TYPES])
NOT_STRING = ValueType([{"type": each} for each in TYPES if each != "string"])


def value_type(parameters: Schema | None, name: str) -> ValueType:
    """Returns the type of a function's parameter. One that is not known is a string."""
    if parameters is None:
        return STRING
    try:
        expander = SchemaExpander(parameters)
        schemas = (property_schema(each, name) for each in expander.objects())
        return ValueType([option for each in schemas for option in expander.alternatives(each)])
    except (UserError, RecursionError):
        return ANY


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def is_object(text: str) -> bool:
    """Returns whether it is a valid JSON object that is not nested too deeply."""
    try:
        return _is_shallow(msgspec.json.decode(text, type=dict[str, Any]))
    except (msgspec.DecodeError, RecursionError):
        return False


def _is_shallow(value: list[Any] | dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        lists = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [x for each in lists for x in each if isinstance(x, dict | list)]):
            return True
    return False

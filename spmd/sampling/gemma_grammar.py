"""The grammar of Gemma's arguments: an object with bare keys, and raw strings at any depth."""

import json
from typing import Any

from spmd.sampling.lark import Lark
from spmd.sampling.xml_grammar import CONDITIONS, XmlArguments
from spmd.text.dialects import ParameterTags
from spmd.text.object_reader import BARE_KEY
from spmd.text.schemas import Schema

OF_ARRAYS = {"enum", "prefixItems", "contains", "uniqueItems", "unevaluatedItems"}


class GemmaArguments(XmlArguments):
    _key, _separator = BARE_KEY, '","'

    def __init__(self, lark: Lark, quote: str) -> None:
        super().__init__(lark, ParameterTags("", quote, quote))
        self._names = dict[str, str]()  # of the rule for each schema of the current tool
        self._pending = list[tuple[str, Any]]()

    def rule(self, parameters: Schema, is_strict: bool) -> str:
        self._names.clear()
        rule = super().rule(parameters, is_strict)
        while self._pending:
            name, schema = self._pending.pop()
            self._lark.define(name, " | ".join(self._options(schema)))
        return rule

    def _object(self, schema: Schema) -> str:
        return f'"{{" {super()._object(schema)} "}}"'

    def _parameter(self, key: str, schema: Any) -> str:
        value = self._value(schema)
        return value and self._lark.rule(f'{key} ":" {value}')

    def _value(self, schema: Any) -> str:
        """Returns the name of a rule that is written later, or nothing if no value is allowed."""
        if (text := json.dumps(schema)) not in self._names:
            self._names[text] = ""
            if self._expander.alternatives(schema):
                self._names[text] = self._lark.declare()
                self._pending.append((self._names[text], schema))
        return self._names[text]

    def _options(self, schema: Any) -> list[str]:
        lark, quote, options, scalars = self._lark, self._tags.closer, [], []
        for each in self._expander.alternatives(schema):
            if each["type"] == "string":
                text = lark.ended_by(self._strings([each], []), quote)
                options.append(f"{lark.literal(quote)} {text}")
            elif each["type"] == "object":
                options.append(self._object(each))
            elif each["type"] == "array":
                options.append(self._array(each))
            else:
                scalars.append(each)
        return [*options, self._others(schema, scalars)] if scalars else options

    def _array(self, schema: Schema) -> str:
        self._refuse(schema.keys() & (CONDITIONS | OF_ARRAYS))
        item = self._value(schema.get("items", True))
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if not item or most == 0:
            return '"[" "]"'
        count = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
        more = "" if most == 1 else f'("," {item}){{{count}}}'
        return f'"[" ({item} {more}){"?" * (not least)} "]"'

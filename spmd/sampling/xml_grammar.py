"""The grammar of arguments that are raw text between tags.

llguidance reads schemas only for JSON. Numbers, arrays and objects are JSON here too, but the list
of parameters and the strings, which have no quotes or escapes, need rules of their own.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from llguidance import LLMatcher

from spmd.errors import UserError
from spmd.sampling.lark import (
    ANY_TEXT,
    MAX_OBJECTS,
    Lark,
    check_size,
    not_starting,
    one_of,
    without,
)
from spmd.text import schemas
from spmd.text.arguments import BRACKETS, PYTHON_LITERALS
from spmd.text.dialects import ParameterTags
from spmd.text.schemas import Schema, SchemaExpander
from spmd.text.xml_calls import KEY_CHARACTER

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31"
_DATE, _CLOCK = rf"[0-9]{{4}}-({_DAY})", r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL, _OCTET = (
    r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?",
    r"(25[0-5]|(2[0-4]|1[0-9]|[1-9])?[0-9])",
)
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
# Keywords that llguidance may enforce in JSON, and that the rules here do not.
CONDITIONS = {"allOf", "not", "if"}
OF_OBJECTS = {"enum", "patternProperties", "propertyNames", "minProperties", "maxProperties"}
OF_OBJECTS |= {"dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
REGEX_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


class XmlArguments:
    """Writes the rules for the arguments of one request's tools."""

    _key, _separator = f"{KEY_CHARACTER}+", ""  # a regex, and a literal between parameters

    def __init__(self, lark: Lark, tags: ParameterTags) -> None:
        self._lark, self._tags = lark, tags
        self._expander, self._is_strict = SchemaExpander({}), False  # of the current tool
        # Each value's schema has its own copy of what it refers to, so the total needs a limit.
        self._objects_left = 10 * MAX_OBJECTS

    def rule(self, parameters: Schema, is_strict: bool) -> str:
        self._expander, self._is_strict = SchemaExpander(parameters), is_strict
        objects = list(map(self._object, self._expander.objects()))
        if not objects:
            raise UserError("the schema cannot be enforced: a tool's parameters must be an object")
        return self._lark.rule(" | ".join(objects))

    def _object(self, schema: Schema) -> str:
        """Parameters may come in any order, since models do not keep to the schema's."""
        self._refuse(schema.keys() & (CONDITIONS | OF_OBJECTS))
        needed = dict.fromkeys(schemas.required(schema))
        keys, rules = list({**needed, **schemas.properties(schema)}), {}
        for key in keys:
            value = schemas.property_schema(schema, key)
            if re.fullmatch(self._key, key) and (rule := self._parameter(json.dumps(key), value)):
                rules[key] = rule
            elif key in needed:
                raise UserError(f"the schema cannot be enforced: {key!r:.80} cannot be written")
        other_key = f"/{self._key}/" + f" & ~{one_of(keys)}" * bool(keys)
        others = schema.get("additionalProperties", True)
        return self._lark.any_order(
            [rules.pop(key) for key in needed],
            list(rules.values()),
            self._parameter(self._lark.terminal(other_key), others),
            self._separator,
        )

    def _parameter(self, key: str, schema: Any) -> str:
        """Returns the rule for a key and its value, or nothing if no value is allowed."""
        lark, tags = self._lark, self._tags
        options = self._expander.alternatives(schema)
        strings = [each for each in options if each["type"] == "string"]
        others = [each for each in options if each["type"] != "string"]
        closer, values = tags.padding + tags.closer, []
        if strings:
            text = self._strings(strings, [] if tags.json_value else others)
            values.append(
                f"{lark.literal(tags.value + tags.padding)} {lark.ended_by(text, closer)}"
            )
        if others:
            opener = lark.literal((tags.json_value or tags.value) + tags.padding)
            values.append(f"{opener} ({self._others(schema, others)}) {lark.literal(closer)}")
        value = " | ".join(values)
        body = f"{lark.literal(tags.key)} {key} ({value}) {lark.literal(tags.gap)}"
        return lark.rule(body) if values else ""

    def _strings(self, strings: Sequence[Schema], rivals: Sequence[Schema]) -> str:
        """`rivals` are the other types as which the parser would try to read the same text."""
        tags, options = self._tags, []
        brackets = sorted({BRACKETS[each["type"]] for each in rivals if each["type"] in BRACKETS})
        for schema in strings:
            terms = [ANY_TEXT, *self._constraints(schema)]
            if "enum" not in schema:
                terms += [not_starting(one_of(brackets))] * bool(brackets)
                self._refuse({name for each in rivals for name in each.keys() & BOUNDS})
            options.append(f"({' & '.join(terms)})")
        closer = json.dumps(tags.closer)
        ends = rf"({json.dumps(tags.padding + tags.closer)} | {closer} /[\s\x1c-\x1f]*</)"
        return f"({' | '.join(options)}) & {self._lark.terminal(without(ends))}"

    def _constraints(self, schema: Schema) -> Iterator[str]:
        self._refuse(schema.keys() & CONDITIONS)
        if "enum" in schema:
            yield one_of(schema["enum"])
        if schema.keys() & {"minLength", "maxLength"}:
            yield f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
        if (name := schema.get("format")) in FORMATS:
            yield f"/{FORMATS[name]}/"
        elif name:
            self._refuse({f"the format {name}"})
        if "pattern" in schema:
            terminal = _search(schema["pattern"])
            if LLMatcher.validate_grammar(f"start: PATTERN\nPATTERN: {terminal}"):
                self._refuse({f"the pattern {schema['pattern']}"})
            else:
                yield terminal

    def _others(self, schema: Any, others: Sequence[Schema]) -> str:
        words, types = list[str](), list[str]()
        for each in others:
            if each["type"] in ("boolean", "null"):
                self._refuse(each.keys() & CONDITIONS)
                values = each.get("enum", [True, False] if each["type"] == "boolean" else [None])
                words += map(json.dumps, values)
            else:
                types.append(each["type"])
        if self._tags.has_python_literals:
            words += [python for python, word in PYTHON_LITERALS.items() if word in words]
        options = [one_of(words)] if words else []
        if types:
            options.append(self._json({"allOf": [schema, {"type": sorted(set(types))}]}))
        return " | ".join(options)

    def _json(self, schema: Schema) -> str:
        schema = _standalone(schema, self._expander.root)
        size = check_size([schema], 2 * MAX_OBJECTS) + len(json.dumps(schema)) // 100
        self._objects_left -= size
        if self._objects_left < 0:
            raise UserError(schemas.TOO_COMPLEX)
        return self._lark.json(schema, self._is_strict)

    def _refuse(self, keywords: set[str]) -> None:
        if keywords and self._is_strict:
            raise UserError(
                f"the schema cannot be enforced: {min(keywords):.80} is not supported at this "
                "place in the model's tool calls; remove it, or turn off strict"
            )


def _standalone(schema: Schema, root: Schema) -> Schema:
    """Returns a part of `root` with definitions of its own for all that it refers to."""
    numbers, references = dict[str, int](), list[str]()

    def renumbered(value: dict[str, Any]) -> dict[str, Any]:
        if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
            if reference not in numbers:
                numbers[reference] = len(references)
                references.append(reference)
            value["$ref"] = f"#/$defs/{numbers[reference]}"
        return value

    def copy(value: Any) -> Any:
        return json.loads(json.dumps(value), object_hook=renumbered)

    schema = copy(schema)
    # The list grows as it is read.
    definitions = {str(n): copy(schemas.resolve(each, root)) for n, each in enumerate(references)}
    return {**schema, "$defs": definitions}


def _search(pattern: str) -> str:
    """Returns a terminal for the texts in which a schema's pattern finds a match."""
    branches, depth = [list[str]()], 0
    for token in REGEX_TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    regexes = []
    for tokens in branches:
        tokens = tokens[1:] if tokens[:1] == ["^"] else ["(?s:.*)", *tokens]
        tokens = tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, "(?s:.*)"]
        regexes.append("".join(tokens))
    regex = re.sub(r"(?s)[/\n]|\\.", _for_lark, "|".join(regexes))
    return f"/({regex})/"


def _for_lark(match: re.Match[str]) -> str:
    """Escapes what would end a regex in Lark. In a schema, digits and words are ASCII."""
    changes = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    return changes.get(match[0], match[0])

"""What a JSON schema allows at its top level: enough to type a value that is written as text."""

import json
from collections.abc import Mapping
from itertools import product
from typing import Any
from urllib.parse import unquote

from spmd.errors import UserError

Schema = Mapping[str, Any]

TYPES = "string", "integer", "number", "boolean", "null", "array", "object"
# References and unions can multiply, so the work of expanding them is limited.
MAX_STEPS, STEPS_PER_CHARACTER = 200_000, 40
TOO_COMPLEX = "a schema has too many references and unions; simplify it"
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "type", "nullable", "const"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions", "$comment"}


class SchemaExpander:
    """Expands the parts of one schema, `root`."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._steps_left = min(MAX_STEPS, STEPS_PER_CHARACTER * (10 + len(json.dumps(root))))

    def alternatives(self, schema: Any) -> list[Schema]:
        """Returns schemas of one `type` each, of which a value must match one.

        References and unions are expanded, and `const` becomes `enum`. Where numbers are allowed,
        integers are listed too. A keyword that could not be merged is named under `allOf`.
        """
        try:
            return self._expand(schema, ())
        except RecursionError:
            raise UserError(TOO_COMPLEX) from None

    def objects(self) -> list[Schema]:
        return [each for each in self.alternatives(self.root) if each["type"] == "object"]

    def _expand(self, schema: Any, followed: tuple[str, ...]) -> list[Schema]:
        if not isinstance(schema, dict):
            schema = {"enum": []} if schema is False else {}
        self._count(schema)
        found, unions = _by_type(schema), [[each] for each in _list(schema.get("allOf"))]
        unions += filter(None, (_list(schema.get(name)) for name in ("anyOf", "oneOf")))
        if isinstance(reference := schema.get("$ref"), str):
            unions.append([reference not in followed and resolve(reference, self.root)])
            followed += (reference,)
        for union in unions:
            options = [option for each in union for option in self._expand(each, followed)]
            merged = list[Schema]()
            for a, b in product(found, options):
                if a["type"] != b["type"]:
                    self._count()
                    continue
                self._count(a, b)
                if (both := _merged(a, b)).get("enum") != []:
                    merged.append(both)
            found = merged
        return found

    def _count(self, *schemas: Schema) -> None:
        parts = [each.get(name) for each in schemas for name in ("enum", "properties", "required")]
        sizes = (len(each) for each in (*schemas, *parts) if isinstance(each, list | dict))
        self._steps_left -= 1 + sum(sizes)
        if self._steps_left < 0:
            raise UserError(TOO_COMPLEX)


def resolve(reference: str, root: Schema) -> Any:
    """Returns what a local reference points to, or True, which allows anything."""
    document, *path = unquote(reference).split("/")
    value: Any = root if document == "#" else True
    for name in path:
        if isinstance(value, list):
            value = {str(n): each for n, each in enumerate(value)}
        name = name.replace("~1", "/").replace("~0", "~")
        value = value.get(name, True) if isinstance(value, Mapping) else True
    return value


def properties(schema: Schema) -> Schema:
    declared = schema.get("properties")
    return declared if isinstance(declared, dict) else {}


def required(schema: Schema) -> list[str]:
    return [name for name in _list(schema.get("required")) if isinstance(name, str)]


def property_schema(schema: Schema, name: str) -> Any:
    return properties(schema).get(name, schema.get("additionalProperties", True))


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    kinds = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def _by_type(schema: Schema) -> list[Schema]:
    given = schema.get("type")
    types = [each for each in TYPES if each == given or each in _list(given)] or list(TYPES)
    types += ["integer"] * ("number" in types) + ["null"] * (schema.get("nullable") is True)
    rest = {name: schema[name] for name in schema.keys() - _COMBINING - _ANNOTATIONS - {"enum"}}
    found: list[Schema] = [rest | {"type": each} for each in dict.fromkeys(types)]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return found
    found = [{**each, "enum": [v for v in values if type_of(v) == each["type"]]} for each in found]
    return [each for each in found if each["enum"]]


def _merged(a: Schema, b: Schema) -> Schema:
    both = {**a, **b}
    for name in a.keys() & b.keys():
        if name == "enum":
            allowed = set(map(json.dumps, b[name]))
            both[name] = [each for each in a[name] if json.dumps(each) in allowed]
        elif name == "required":
            both[name] = list(dict.fromkeys(required(a) + required(b)))
        elif name == "properties":
            first, second = properties(a), properties(b)
            shared = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
            both[name] = {**first, **second, **shared}
        elif a[name] != b[name]:
            both["allOf"] = name
    return both


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []

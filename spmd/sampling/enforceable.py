"""Rewrites what pydantic and zod put in schemas into keywords that llguidance can enforce.

A value that matches the result matches the original, as long as the schema is strict.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from spmd.text.schemas import Schema, properties, required, resolve

type Node = dict[str, Any]

# Any other format is a mere annotation, as JSON Schema has it.
FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# The starts of pydantic's decimal and zod's email, and the same without their lookaheads.
WITHOUT_LOOKAHEAD = {
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@": (
        r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]@"
    ),
}
NAMED_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"
INNER_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
)


def enforceable(schema: Schema, is_strict: bool) -> Schema:
    """Unless `is_strict`, patterns that cannot be enforced are dropped."""
    text = json.dumps(schema)
    root: Node = json.loads(text)
    for node in list(_nodes(root)):
        _rewrite_string(node, is_strict)
        _rewrite_names(node, root)
        if "/oneOf/" not in text:  # or a reference would lose its target
            _rewrite_tagged_union(node, root)
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if node.get("not") == {}:  # zod's `never` and `undefined`
            node.clear()
            node["allOf"] = [False]
    return root


def _nodes(root: Node) -> Iterator[Node]:
    """Yields every schema in `root`, but no data such as a `const` or a `default`."""
    pending: list[Any] = [root]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            yield node
            pending += map(node.get, INNER_SCHEMAS)
            for named in map(node.get, NAMED_SCHEMAS):
                pending += named.values() if isinstance(named, dict) else ()


def _rewrite_string(node: Node, is_strict: bool) -> None:
    if isinstance(name := node.get("format"), str) and name not in FORMATS:
        del node["format"]
        if re.fullmatch("uuid[1-8]", name):
            node.setdefault("pattern", UUID % name[-1])
    if not isinstance(node.get("pattern"), str):
        return
    for start, plain in WITHOUT_LOOKAHEAD.items():
        if node["pattern"].startswith(start):
            node["pattern"] = plain + node["pattern"].removeprefix(start)
    alone = {"type": "string", "pattern": node["pattern"]}
    if not is_strict and LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(alone)):
        del node["pattern"]


def _rewrite_names(node: Node, root: Node) -> None:
    """Replaces the `propertyNames` of a dict or a record."""
    names = _followed(node.get("propertyNames"), root)
    if names is None or names.get("type", "string") != "string":
        return
    keywords = names.keys() - {"type", "title", "description"}
    values = node.get("additionalProperties", True)
    if keywords and node.keys() & {"properties", "patternProperties"}:
        return
    if keywords == {"enum"} and isinstance(names["enum"], list):
        keys = [each for each in names["enum"] if isinstance(each, str)]
        # One definition serves all keys, or the schema could grow without limit.
        if not isinstance(definitions := root.setdefault("$defs", {}), dict):
            return
        name = f"values-{len(definitions)}"
        while name in definitions:
            name += "-"
        definitions[name] = values
        node["properties"] = {key: {"$ref": f"#/$defs/{name}"} for key in keys}
    elif keywords == {"pattern"} and isinstance(names["pattern"], str):
        node["patternProperties"] = {names["pattern"]: values}
    elif keywords:
        return
    if keywords:
        node["additionalProperties"] = False
    del node["propertyNames"]


def _rewrite_tagged_union(node: Node, root: Node) -> None:
    """Makes `anyOf` of a `oneOf` whose objects differ in a tag, and has the tag written."""
    if "anyOf" in node or not isinstance(node.get("oneOf"), list):
        return
    branches = [_followed(each, root) or {} for each in node["oneOf"]]
    if not branches or any(each.get("type") != "object" for each in branches):
        return
    for tag in properties(branches[0]):
        choices = [_strings(_followed(properties(each).get(tag), root)) for each in branches]
        if all(choices) and len(set().union(*choices)) == sum(map(len, choices)):
            for each in branches:
                each["required"] = list(dict.fromkeys([tag, *required(each)]))
            node["anyOf"] = node.pop("oneOf")
            return


def _strings(schema: Node | None) -> set[str]:
    """Returns the values that a schema allows, if it lists them and all are strings."""
    values = schema and ([schema["const"]] if "const" in schema else schema.get("enum"))
    is_listed = isinstance(values, list) and all(isinstance(each, str) for each in values)
    return set(values or ()) if is_listed else set()


def _followed(schema: Any, root: Node) -> Node | None:
    """Returns the schema, or what it refers to if it says nothing else."""
    says = schema.keys() - {"title", "description", "default"} if isinstance(schema, dict) else ()
    if says == {"$ref"} and isinstance(schema["$ref"], str):
        schema = resolve(schema["$ref"], root)
    return schema if isinstance(schema, dict) else None

"""Writing grammars in llguidance's Lark syntax."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from spmd.errors import UserError
from spmd.text.schemas import Schema

# If white space is left free, a small model may never stop writing it.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance recurses through a schema, and its time is quadratic in the number of properties.
MAX_OBJECTS, MAX_PATTERN_LENGTH = 2000, 1000
ANY_TEXT = "/(?s:.*)/"
# Not only UTF-8. If a negation ends in this, llguidance sees at once when nothing can match it;
# otherwise it tries every length that a `maxLength` allows, and gives up.
ANY_BYTES = r"(~/[^\s\S]/)"


class Lark:
    """A grammar under construction.

    llguidance's lexer is greedy and never backs up. So no literal may run on into what another
    would match, and free text must be one terminal with the literal that ends it.
    """

    def __init__(self, markers: Sequence[str], special: Callable[[str], int | None]) -> None:
        """`special` gives the id of a marker that is a special token, which no text matches."""
        self._tokens = {each: id for each in markers if (id := special(each)) is not None}
        self._names: dict[tuple[str, str], str] = {}
        self._lines = list[str]()

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, prefix: str = "rule", options: str = "") -> str:
        """Returns the name of a rule with this body."""
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = f"{prefix}_{len(self._lines)}"
            self._lines.append(f"{name}{options}: {body}")
        return self._names[prefix, body]

    def declare(self) -> str:
        """Returns a name for a rule that may refer to itself. `define` gives it its body."""
        self._lines.append("")
        return f"declared_{len(self._lines)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def terminal(self, body: str) -> str:
        return self.rule(body, "TERMINAL")

    def json(self, schema: Schema, is_strict: bool) -> str:
        options = JSON_LAYOUT | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        return self.rule("%json " + json.dumps({**schema, "x-guidance": options}))

    def any_order(
        self, required: Sequence[str], optional: Sequence[str], repeated: str, separator: str = ""
    ) -> str:
        """Returns a rule for each item at most once, and for `repeated` any number of times."""
        items, name = [*required, *optional], f"set_{len(self._lines)}"
        free, ordered = items[:64], items[64:]  # a rule's parameter has 64 bits
        options = ['""' + f" %if is_ones([0:{min(len(required), 64)}])" * bool(required)]
        options += [
            f"{separator} {item} {name}::set_bit({n}) %if bit_clear({n})"
            for n, item in enumerate(free)
        ]
        options += [f"{separator} {repeated} {name}::_"] * bool(repeated)
        self._lines.append(f"{name}::_: " + "\n | ".join(options))
        rest = [
            f"({separator} {item})" + "?" * (n >= len(required))
            for n, item in enumerate(ordered, 64)
        ]
        if separator:  # none comes before the first item
            firsts = [f"{item} {name}::{1 << n:#x}" for n, item in enumerate(free)]
            firsts += [f"{repeated} {name}::0x0"] * bool(repeated)
            some = f"(({' | '.join(firsts)}) {' '.join(rest)})" + "?" * (not required)
            return self.rule(some if firsts else '""')
        return self.rule(" ".join([f"{name}::0x0" if free else f"({repeated})*", *rest]))

    def literal(self, text: str) -> str:
        return " ".join(map(self._piece, self._split(text, "\n")))

    def ended_by(self, terminal: str, text: str) -> str:
        """Returns free text and then the literal `text`, which the terminal must not contain."""
        first, *rest = self._split(text)
        if first in self._tokens:
            return f"{self.terminal(terminal)} {self.literal(text)}"
        joined = f"({terminal}) {json.dumps(first)}"
        if rest:
            return f"{self.terminal(joined)} {self.literal(''.join(rest))}"
        # Unless it is told to end here, llguidance fails where only a special token may follow.
        return self.rule(joined, "lazy", "[lazy]")

    def _split(self, text: str, *separators: str) -> list[str]:
        pattern = "|".join(map(re.escape, [*self._tokens, *separators])) or "(?!)"
        return list(filter(None, re.split(f"({pattern})", text)))

    def _piece(self, text: str) -> str:
        return f"<[{self._tokens[text]}]>" if text in self._tokens else json.dumps(text)


def one_of(texts: Sequence[str]) -> str:
    return f"({' | '.join(map(json.dumps, texts))})"


def without(terminal: str) -> str:
    """Returns a terminal for any text that does not contain this one."""
    return f"{ANY_TEXT} & ~({ANY_BYTES} {terminal} {ANY_BYTES})"


def not_starting(terminal: str) -> str:
    return f"{ANY_TEXT} & ~({terminal} {ANY_BYTES})"


def check_size(pending: list[Any], limit: int = MAX_OBJECTS) -> int:
    """Returns how many objects and names these schemas have, unless they are too large."""
    objects = 0
    while pending:
        if isinstance(value := pending.pop(), list):
            pending += value
        elif isinstance(value, dict | bool):  # `true` is a schema too
            objects, value = objects + 1, value if isinstance(value, dict) else {}
            pending += value.values()
            objects += _undeclared_names(value)
            named = value.get("patternProperties")
            patterns = [value.get("pattern"), *(named if isinstance(named, dict) else ())]
            if any(isinstance(each, str) and len(each) > MAX_PATTERN_LENGTH for each in patterns):
                raise UserError(f"a schema's pattern may have {MAX_PATTERN_LENGTH} characters")
            if objects > limit:
                raise UserError(
                    f"schemas that are enforced may have {MAX_OBJECTS} objects and names in all"
                )
    return objects


def _undeclared_names(schema: Schema) -> int:
    """Counts the names that are only in `required`. Each costs as much as a property."""
    required, properties = schema.get("required"), schema.get("properties")
    declared = properties if isinstance(properties, dict) else {}
    names = required if isinstance(required, list) else ()
    return sum(not isinstance(name, str) or name not in declared for name in names)

"""Reading a file of requests, one JSON object a line."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from spmd.batch.recover_id import recover_id
from spmd.config import whole_numbers
from spmd.errors import UserError, reading

MAX_LINE_BYTES = 1 << 26
PROMPT_FIELDS = ("prompt", "messages", "system")
Id = str | int


class Line(NamedTuple):
    id: Id
    number: int  # in the file
    fields: dict[str, Any]
    problem: str | None = None
    is_openai: bool = False
    metadata: Any = None
    key: str = ""  # a hash of its content, which no other line has
    is_repeat: bool = False  # whether an earlier line has its prompt


class RequestsFile:
    """The file is read once to check it and again as the job runs, so it is never in memory."""

    def __init__(self, path: Path, part: str | None) -> None:
        self.path, self.part = path, _parse_part(part)
        self._digest = xxhash.xxh3_128()
        self.keys = dict[Id, str]()  # of this --part's lines
        self.line_numbers = dict[Id, int]()  # of every part's lines
        unreadable = list[tuple[bool, Line, Id]]()
        with reading(path, "file of requests"):
            self._size_and_mtime = _size_and_mtime(path)
            if not path.is_file():
                raise UserError(f"{path} is not a plain file, which a job needs to go on from")
            for in_part, text, line in self._lines():
                self._digest.update(text + b"\n")
                if line.problem and (own_id := recover_id(text)) is not None:
                    unreadable.append((in_part, line, own_id))
                else:
                    self._claim(line, in_part)
        # A recovered id is used only if no other line has it, or may need it as its default.
        defaults = {line.id for _, line, _ in unreadable}
        self._recovered = dict[int, Id]()
        for in_part, line, own_id in unreadable:
            if own_id not in self.line_numbers and own_id not in defaults:
                self._recovered[line.number] = own_id
            self._claim(self._with_own_id(line), in_part)

    def _claim(self, line: Line, in_part: bool) -> None:
        """Records a line's id, and refuses one that another line has."""
        if (other := self.line_numbers.setdefault(line.id, line.number)) != line.number:
            first, second = sorted((other, line.number))
            raise UserError(f"{self.path}: lines {first} and {second} have the id {line.id!r:.80}")
        if in_part:
            self.keys[line.id] = line.key

    def _with_own_id(self, line: Line) -> Line:
        return line._replace(id=self._recovered.get(line.number, line.id))

    @property
    def digest(self) -> str:
        """A hash of the requests, which ignores blank lines, line endings and a BOM."""
        return self._digest.hexdigest()

    def keys_up_to(self, digest: str) -> dict[Id, str] | None:
        """Returns the keys of the first lines, if some number of them have this digest."""
        so_far, keys = xxhash.xxh3_128(), dict[Id, str]()
        for in_part, text, line in self._lines():
            so_far.update(text + b"\n")
            if in_part:
                keys[self._with_own_id(line).id] = line.key
                keys.setdefault(line.id, line.key)  # version 1 recovered no ids
            if so_far.hexdigest() == digest:
                return keys
        return None

    def __iter__(self) -> Iterator[Line]:
        for in_part, _, line in self._lines():
            if _size_and_mtime(self.path) != self._size_and_mtime:
                raise UserError(f"{self.path} has changed while the job ran")
            if in_part:
                yield self._with_own_id(line)

    def _lines(self) -> Iterator[tuple[bool, bytes, Line]]:
        """Yields for each request: whether it belongs to this --part, its text, and its fields."""
        index, parts = self.part
        copies, prompts = Counter[bytes](), set[int]()
        with self.path.open("rb") as file:
            if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise UserError(f"{self.path} is UTF-16; save it as UTF-8")
            number = count = 0
            while text := file.readline(MAX_LINE_BYTES):
                number += 1
                if len(text) == MAX_LINE_BYTES:
                    raise UserError(f"{self.path}: line {number} is longer than 64 MiB")
                if text := text.removeprefix(codecs.BOM_UTF8).strip():
                    if text == b"[" and not count:
                        raise UserError(f"{self.path} is one JSON array; give one object a line")
                    count += 1
                    line, content, prompt = _parse(text, number, f"request-{count}")
                    copies[digest := xxhash.xxh3_128_digest(content)] += 1
                    key = xxhash.xxh3_64_hexdigest(digest, seed=copies[digest])
                    line = line._replace(key=key, is_repeat=prompt in prompts)
                    prompts.add(prompt)
                    yield count % parts == index, text, line


def _parse(text: bytes, number: int, default_id: str) -> tuple[Line, bytes, int]:
    """Returns the line, its content without regard to spacing, and a hash of its prompt."""
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
        content = msgspec.json.encode(fields)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        problem = f"it is not a JSON object in UTF-8: {error}"
        return Line(default_id, number, {}, problem, b'"custom_id"' in text), text, 0
    is_openai = "custom_id" in fields or {"url", "body"} <= fields.keys()
    request = body if is_openai and isinstance(body := fields.get("body"), dict) else fields
    metadata = fields.pop("metadata", request.get("metadata"))
    prompt = msgspec.json.encode([request.get(name) for name in PROMPT_FIELDS])
    line = Line(default_id, number, fields, None, is_openai, metadata)
    name = "custom_id" if is_openai else "id"
    if type(id := fields.pop(name, None)) is float:
        id = whole_numbers(id)
    if type(id) in (str, int):
        line = line._replace(id=id)
    elif id is not None:
        line = line._replace(problem=f"its {name} must be a string or an integer")
    return line, content, xxhash.xxh3_64_intdigest(prompt)


def _parse_part(text: str | None) -> tuple[int, int]:
    """Returns (I, N). Parts 0 and N are the same, so job arrays may count from 0 or from 1."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", "0/1" if text is None else text)
    if not match or not int(match[2]) or int(match[1]) > int(match[2]):
        raise UserError(f"--part {text} is not of the form I/N, with I up to N")
    return int(match[1]) % int(match[2]), int(match[2])


def _size_and_mtime(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_size, status.st_mtime_ns

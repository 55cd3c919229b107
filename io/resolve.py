"""From what a user calls a model to a model file, repacking into the cache when needed."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import h5py

from spmd.errors import UserError
from spmd.io.cache_folder import DiskCache, cache_folder
from spmd.io.header import Header
from spmd.io.model_file import CONVERTER_VERSION, FORMAT_VERSION
from spmd.io.sources import hub
from spmd.io.sources.hub_names import hub_name
from spmd.io.sources.paths import is_source_file, source_files

if TYPE_CHECKING:
    from spmd.io.rounding import Rounding
    from spmd.io.sources.source import Source


class Calibration(Protocol):
    @property
    def key(self) -> object:
        """What changes whenever the weights would."""

    def open(self, source: "Source") -> "Rounding": ...


def resolve(
    name: str,
    quant: str | None = None,
    tokenizer: str | None = None,
    rope_theta: float | None = None,
    lora: str | None = None,
    calibration: Calibration | None = None,
    check: Callable[[Header], None] | None = None,
) -> Path:
    """The model file for a path or a hub id. See `repack` for `check`."""
    path = Path(name).expanduser()
    if not (hub_name(name) or path.is_dir() or is_source_file(path)):
        if tokenizer or rope_theta or lora:
            flags = "--tokenizer, --rope-theta and --lora"
            raise UserError(f"{flags} are for repacking, and {path} is done")
        if calibration:
            raise UserError(f"{path} is repacked already; calibrate the model it was made from")
        return path

    copies = _Copies(name, quant, tokenizer, rope_theta, lora, calibration and calibration.key)
    if (cached := copies.current()).exists():
        return cached
    from spmd.io.repack import repack  # a warm start needs none of these
    from spmd.io.sources.opening import open_source
    from spmd.io.writer import discard_unfinished

    source = open_source(name, tokenizer, rope_theta, lora)  # may learn of a new revision
    cached, stale = copies.current(), copies.stale()
    _remember_replaced(cached, [each for each, is_same_source in stale.items() if is_same_source])
    for each in copies.unfinished():
        discard_unfinished(each)
    repack(source, cached, quant, calibration.open(source) if calibration else None, check)
    for each in stale:
        with suppress(OSError):  # in a shared cache, it may be another user's
            each.unlink()
    return cached


def replaced_content_ids(path: Path) -> list[str]:
    """Returns the ids of earlier repacks of the very same files, if `path` is a cached repack."""
    return _replaced(path).read() or []


class _Copies(NamedTuple):
    """The cached repacks of one source with one set of flags.

    Each is named LABEL-SOURCE-STATE-vFORMAT.CONVERTER.h5. SOURCE is a hash of where the source is
    and of the flags, and STATE is a hash of its revision, or of its files' sizes and times.
    """

    name: str
    quant: str | None
    tokenizer: str | None
    rope_theta: float | None
    lora: str | None
    calibration: object

    def current(self) -> Path:
        version = f"v{FORMAT_VERSION}.{CONVERTER_VERSION}"
        return self._path(f"{self._source_key()}-{_hash(self._states())}-{version}")

    def stale(self) -> dict[Path, bool]:
        """Returns the outdated copies, and for each whether the source is unchanged since."""
        states = self._states()
        # The first release hashed source and state together, so only known states can be matched.
        found = {
            self._path(_hash((*each, self.rope_theta, 1))): each == states
            for each in product(*map(_known_states, (self.name, self.tokenizer)))
            if not (self.lora or self.calibration)
        }
        pattern = re.compile(rf".*-{self._source_key()}-(\w+)-v(\d+)\.(\d+)\.h5", re.DOTALL)
        for path in cache_folder("models").glob("*.h5"):
            match = pattern.fullmatch(path.name)
            # A newer spmd that shares the cache keeps its copy.
            if match and (int(match[2]), int(match[3])) <= (FORMAT_VERSION, CONVERTER_VERSION):
                found[path] = match[1] == _hash(states)
        found.pop(self.current(), None)
        return {path: is_same for path, is_same in found.items() if path.exists()}

    def unfinished(self) -> set[Path]:
        """Returns the outdated copies whose repacks were interrupted."""
        partials = cache_folder("models").glob(f".*-{self._source_key()}-*.h5.partial")
        return {path.with_name(path.stem[1:]) for path in partials} - {self.current()}

    def _states(self) -> tuple[object, ...]:
        return tuple(name and _state(name) for name in self._names())

    def _names(self) -> tuple[str | None, ...]:
        """An adapter counts only if there is one, so that copies made without keep their names."""
        return self.name, self.tokenizer, *filter(None, [self.lora])

    def _source_key(self) -> str:
        places = (name and _place(name) for name in self._names())
        return _hash((*places, self.quant, self.rope_theta, *filter(None, [self.calibration])))

    def _path(self, key: str) -> Path:
        label = Path(self.name).expanduser().resolve().name[:100]
        if on_hub := hub_name(self.name):  # some file systems have no colons
            label = on_hub.label.replace(":", "-")[:100]
        return cache_folder("models") / f"{'-'.join(filter(None, [label, self.quant, key]))}.h5"


def _replaced(path: Path) -> DiskCache[list[str]]:
    return DiskCache("replaced", path.name, list[str])


def _remember_replaced(new: Path, earlier: list[Path]) -> None:
    ids = set(replaced_content_ids(new))
    for path in earlier:
        ids.update(replaced_content_ids(path))
        # It may have an older format, so only this attribute is read.
        with suppress(OSError, KeyError), h5py.File(path, "r", locking=False) as file:
            ids.add(file.attrs["content_id"].decode(errors="replace"))
    if ids:
        _replaced(new).write(sorted(ids))


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _place(name: str) -> str:
    return str(hub_name(name) or Path(name).expanduser().resolve())


def _known_states(name: str | None) -> list[object]:
    """Returns its state, after those of the other revisions that have been downloaded."""
    if not (name and (on_hub := hub_name(name))):
        return [name and _state(name)]
    snapshots = hub.repo_folder(on_hub.repo).glob("snapshots/*")
    return [*((name, each.name) for each in snapshots), _state(name)]


def _state(name: str) -> object:
    """What changes when a source does."""
    if on_hub := hub_name(name):
        return str(on_hub), hub.cached_revision(on_hub)
    files = source_files(Path(name).expanduser().absolute())
    return (
        name
        if not files
        else [(f.resolve(), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    )

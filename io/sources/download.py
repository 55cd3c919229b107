"""Fetching a Hub source's weights: whole files if they are small, or else a layer at a time."""

import logging
import os
import shutil
import tempfile
import threading
import weakref
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from spmd.errors import DownloadError
from spmd.io.sources.hub import repo_folder
from spmd.io.sources.hub_file import HubFile
from spmd.io.sources.source import Source
from spmd.io.sources.stored import Stored

log = logging.getLogger(__name__)

MAX_KEPT_BYTES = 10**10  # of a download that stays in Hugging Face's cache, for other quants
RANGE_BYTES = 1 << 26  # of one request
CONNECTIONS = 8
MAX_GAP = 32  # GGUF's padding between tensors is less


class Range(NamedTuple):
    file: HubFile
    start: int
    size: int
    layer: int  # counted in the order of the tensors, the embedding included


@contextmanager
def downloading(source: Source, folder: Path, room: int, first: int = 0) -> Iterator[None]:
    """Makes a source quick to read in the order of its tensors, from the `first` one on.

    It may use `room` bytes in `folder`. A source that is all on this machine needs nothing.
    """
    ranges = _missing_ranges(source, first)
    files = list(dict.fromkeys(each.file for each in ranges))
    if not files or _can_keep(files, folder, room):
        for file in files:
            file.download()
        yield
        return
    sizes = [sum(each.size for each in own) for _, own in groupby(ranges, lambda r: r.layer)]
    if (needed := max(map(sum, pairwise([0, *sizes])))) > room:
        raise DownloadError(
            f"converting {source.provenance.source} needs {(needed - room) // 10**6 + 1} MB more "
            f"in {folder}, for the layers that are being downloaded; make room there"
        )
    log.info("Downloading %.1f GB a layer at a time, and keeping none of it.", sum(sizes) / 1e9)
    window = _Window(ranges, folder)
    try:
        for file in files:
            file.read_fetched = window.read
        yield
    finally:
        window.close()


def download_whole(source: Source, folder: Path, room: int) -> None:
    """For a reader that goes through the weights more than once. `room` is as above."""
    if not (files := list(dict.fromkeys(each.file for each in _missing_ranges(source, 0)))):
        return
    size, (cache, room) = sum(file.size for file in files), _cache_room(files, folder, room)
    if size > room:
        raise DownloadError(
            f"--calibrate downloads {source.provenance.source} whole, which needs "
            f"{(size - room) // 10**6 + 1} MB more in {cache}; make room there, or use --imatrix"
        )
    log.info("Downloading %.1f GB to calibrate on, which will stay in %s.", size / 1e9, cache)
    for file in files:
        file.download()


def _can_keep(files: list[HubFile], folder: Path, room: int) -> bool:
    size, (cache, room) = sum(file.size for file in files), _cache_room(files, folder, room)
    # A copy that is only convenient must not fill the disk.
    return size <= min(MAX_KEPT_BYTES, room // 2) and os.access(cache, os.W_OK)


def _cache_room(files: list[HubFile], folder: Path, room: int) -> tuple[Path, int]:
    """Returns where Hugging Face's cache would put them, and the bytes that they may take there."""
    cache = repo_folder(files[0].repo)
    cache = next(path for path in (cache, *cache.parents) if path.exists())
    is_same_disk = cache.stat().st_dev == folder.stat().st_dev
    return cache, room if is_same_disk else shutil.disk_usage(cache).free


def _missing_ranges(source: Source, first: int) -> list[Range]:
    ranges, seen = [], set()
    layers = groupby(source.spec.tensors()[first:], lambda tensor: tensor.layer)
    for layer, (_, tensors) in enumerate(layers):
        spans = defaultdict(list)
        matrices = (each for tensor in tensors for each in source.tensors[tensor.name])
        for stored in (part for each in matrices for part in _parts(each)):
            file, at = stored.path, stored.offset
            if isinstance(file, HubFile) and not file.local and (file, at) not in seen:
                seen.add((file, at))
                spans[file].append((at, min(at + stored.size, file.size)))
        for file, own in spans.items():
            for start, stop in _joined(own):
                starts = range(start, stop, RANGE_BYTES)
                ranges += [Range(file, at, min(RANGE_BYTES, stop - at), layer) for at in starts]
    return ranges


def _parts(whole: object) -> Iterator[Stored]:
    """The stored tensors that it is read from, such as a matrix and its scales."""
    for each in vars(whole).values():
        if isinstance(each, Stored):
            yield from _parts(each)
    if isinstance(whole, Stored):
        yield whole


def _joined(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if joined and start - joined[-1][1] < MAX_GAP:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


class _Layer:
    """Its ranges, in a file without a name, so that even a killed process leaves nothing."""

    def __init__(self, ranges: list[Range], folder: Path, window: "_Window") -> None:
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, file.close)  # once no thread reads or writes it
        self._descriptor, self._closed = file.fileno(), window.closed
        self._places = dict(
            zip(ranges, accumulate((r.size for r in ranges), initial=0), strict=False)
        )
        self._done: dict[Range, Future[None]] = {
            each: window.pool.submit(self._fetch, each) for each in ranges
        }

    def read(self, within: Range, offset: int, count: int) -> bytes:
        self._done[within].result()
        if self._closed.is_set():  # the range may be unfinished
            return b""
        skipped = offset - within.start
        count = min(count, within.size - skipped)
        return os.pread(self._descriptor, count, self._places[within] + skipped)

    def _fetch(self, each: Range) -> None:
        place = self._places[each]
        for data in each.file.stream(each.start, each.start + each.size):
            if self._closed.is_set():
                return
            while data:
                written = os.pwrite(self._descriptor, data, place)
                data, place = data[written:], place + written


class _Window:
    """Holds the layer that was last read, and fetches the next one meanwhile."""

    def __init__(self, ranges: list[Range], folder: Path) -> None:
        self.pool, self.closed = ThreadPoolExecutor(CONNECTIONS), threading.Event()
        self._folder, self._lock = folder, threading.Lock()
        self._by_layer = [list(own) for _, own in groupby(ranges, lambda each: each.layer)]
        self._places = {own[0].layer: place for place, own in enumerate(self._by_layer)}
        self._by_file: dict[HubFile, list[Range]] = defaultdict(list)
        for each in sorted(ranges, key=lambda each: each.start):
            self._by_file[each.file].append(each)
        self._held: dict[int, _Layer] = {}
        self._current = -1

    def read(self, file: HubFile, offset: int, count: int) -> bytes:
        """Returns up to `count` bytes, or none if they are in no layer."""
        ranges = self._by_file[file]
        within = ranges[bisect(ranges, offset, key=lambda each: each.start) - 1]
        if self.closed.is_set() or not 0 <= offset - within.start < within.size:
            return b""
        return self._move_to(self._places[within.layer]).read(within, offset, count)

    def close(self) -> None:
        self.closed.set()
        self.pool.shutdown(cancel_futures=True)
        self._held = {}

    def _move_to(self, place: int) -> _Layer:
        with self._lock:
            if place != self._current:
                # A tied embedding first looks at the last norm, which is no reason to read on.
                ahead = 2 if place in (0, self._current + 1) else 1
                wanted = range(len(self._by_layer))[place : place + ahead]
                self._held = {n: layer for n, layer in self._held.items() if n in wanted}
                for n in wanted:
                    if n not in self._held:
                        self._held[n] = _Layer(self._by_layer[n], self._folder, self)
                self._current = place
            return self._held[place]

"""A file on the Hub, read by ranges of bytes without being downloaded."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from spmd.errors import DownloadError, UserError
from spmd.io.sources.cursor import MAX_HEADER_BYTES

MIN_READ_AHEAD, MAX_READ_AHEAD = 1 << 13, 1 << 22
ATTEMPTS = 4  # at a range, without receiving a byte


@contextmanager
def asking_hub(repo: str) -> Iterator[None]:
    """Turns any failure of huggingface_hub into one message."""
    from huggingface_hub import errors

    log_in = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except UserError:
        raise
    except errors.GatedRepoError:
        page = f"https://huggingface.co/{repo}"
        raise DownloadError(f"{repo} is gated: accept its terms at {page}, then {log_in}") from None
    except errors.RepositoryNotFoundError:
        raise DownloadError(
            f"{repo} is neither a path here nor a model on the Hub; if it is private, {log_in}"
        ) from None
    except Exception as error:
        cause = " ".join(str(error).split())
        raise DownloadError(
            f"{repo} is no path here, and could not be downloaded: {cause}"
        ) from error


@dataclass(eq=False)
class HubFile:
    repo: str
    commit: str
    path: str
    size: int
    local: Path | None = None  # the whole file, once Hugging Face's cache has it
    # Gives up to so many bytes from an offset, if they have been fetched ahead.
    read_fetched: Callable[["HubFile", int, int], bytes] | None = None

    def __str__(self) -> str:
        return f"{self.repo}/{self.path}"

    @property
    def name(self) -> str:
        return Path(self.path).name

    def open(self, mode: Literal["rb"]) -> Any:
        return self.local.open(mode) if self.local else _Reader(self)

    def download(self) -> None:
        """Puts the whole file in Hugging Face's cache."""
        from huggingface_hub import hf_hub_download

        with asking_hub(self.repo):
            self.local = Path(hf_hub_download(self.repo, self.path, revision=self.commit))

    def stream(self, start: int, stop: int) -> Iterator[bytes]:
        """Yields a range's bytes as they arrive, and goes on after a broken connection."""
        failures = 0
        with asking_hub(self.repo):
            while start < stop:
                with self._request(start, stop) as response:
                    at = start if response.status_code == 206 else 0
                    try:
                        for data in response.iter_bytes():
                            if wanted := data[max(start - at, 0) : stop - at]:
                                yield wanted
                                start, failures = start + len(wanted), 0
                            if (at := at + len(data)) > stop:
                                break
                    except Exception:  # whose type depends on the library's HTTP client
                        if failures == ATTEMPTS:
                            raise
                if (failures := failures + 1) > ATTEMPTS:
                    raise DownloadError(f"the Hub sends nothing of {self} after byte {start}")

    @contextmanager
    def _request(self, start: int, stop: int) -> Iterator[Any]:
        # HfFileSystem would ask about each file again, and take a whole file for the range.
        from huggingface_hub import constants, hf_hub_url

        utils = import_module("huggingface_hub.utils")  # public, but its types export nothing

        url = hf_hub_url(self.repo, self.path, revision=self.commit)
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        headers, timeout = utils.build_hf_headers() | wanted, constants.HF_HUB_DOWNLOAD_TIMEOUT
        with utils.http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response:
            utils.hf_raise_for_status(response)
            # Some mirrors send every file from its start, which will do for a header.
            if start > MAX_HEADER_BYTES and response.status_code != 206:
                raise DownloadError(
                    f"the server of {self} does not send parts of files; "
                    f"run `hf download {self.repo}` first"
                )
            yield response


class _Reader(AbstractContextManager["_Reader"]):
    """As a binary file. A header's length is not known, so each request is twice the last."""

    def __init__(self, file: HubFile) -> None:
        self._file, self._position = file, 0
        self._start, self._block = 0, b""

    def __exit__(self, *_: object) -> None:
        self._block = b""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, count: int) -> bytes:
        parts, stop = [], min(self._position + count, self._file.size)
        while self._position < stop:
            parts.append(self._read_some(self._position, stop - self._position))
            self._position += len(parts[-1])
        return b"".join(parts)

    def readinto(self, buffer: memoryview) -> int:
        data = self.read(buffer.nbytes)
        buffer.cast("B")[: len(data)] = data
        return len(data)

    def _read_some(self, at: int, count: int) -> bytes:
        file = self._file
        if file.read_fetched and (data := file.read_fetched(file, at, count)):
            return data
        if not 0 <= at - self._start < len(self._block):
            ahead = min(max(2 * len(self._block), MIN_READ_AHEAD), MAX_READ_AHEAD)
            self._block = b"".join(file.stream(at, min(at + max(count, ahead), file.size)))
            self._start = at
        return self._block[at - self._start : at - self._start + count]

"""A repository on the Hugging Face Hub at one commit, and what Hugging Face's cache has of it."""

import re
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from spmd.errors import DownloadError, UserError
from spmd.io.cache_folder import DiskCache
from spmd.io.sources.hub_file import HubFile, asking_hub
from spmd.io.sources.hub_names import HubName
from spmd.kernels.runtime.caching import write_whole


class Snapshot:
    """The newest commit of a revision. Without the Hub, it is the one that was last fetched."""

    def __init__(self, name: HubName) -> None:
        self.name = name
        self._unreachable: DownloadError | None = None
        try:
            self.commit, self.files = _list_files(name)
        except DownloadError as error:
            if not (commit := cached_revision(name)):
                raise
            self.commit, self._unreachable = commit, error
            self.files = _list_cached(name.repo, commit)
            if not self.files:
                raise
        self.folder = repo_folder(name.repo) / "snapshots" / self.commit

    def fetch(self, patterns: list[str]) -> Path:
        """Downloads whichever of these small files exist, and returns the folder that has them."""
        from huggingface_hub import snapshot_download

        wanted = [f for f in self.files if any(fnmatch(f, pattern) for pattern in patterns)]
        if not all((self.folder / file).exists() for file in wanted):
            with asking_hub(self.name.repo):
                snapshot_download(self.name.repo, revision=self.commit, allow_patterns=patterns)
        self._add_ref()
        return self.folder

    def locate(self, path: Path) -> HubFile:
        """Returns the file that a download would put at `path`."""
        if not (file := self.files.get(within := str(path.relative_to(self.folder)))):
            self.check_reachable()
            raise UserError(f"{self.name.repo} has no {within}")
        return file

    def check_reachable(self) -> None:
        """For a file that seems to be missing: the cache alone cannot tell."""
        if self._unreachable:
            raise self._unreachable

    def remember(self) -> None:
        """Makes this the commit that `cached_revision` gives."""
        self._add_ref()
        _last_used(self.name).write((_read_ref(self.name), self.commit))

    def _add_ref(self) -> None:
        """An existing ref is never moved: other tools and names rely on the files it leads to."""
        if not _read_ref(self.name):
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                _ref(self.name).parent.mkdir(parents=True, exist_ok=True)
                write_whole(_ref(self.name), self.commit.encode())


def cached_revision(name: HubName) -> str | None:
    """The commit that we or `hf download` last fetched. Asks no server, for a warm start."""
    ref, last = _read_ref(name), _last_used(name).read()
    return last[1] if last and ref in (None, last[0]) else ref


def repo_folder(repo: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def _last_used(name: HubName) -> DiskCache[tuple[str | None, str]]:
    """What the ref was when this name was last opened, and the commit that it then got."""
    return DiskCache("revisions", str(name), tuple[str | None, str])


def _ref(name: HubName) -> Path:
    return repo_folder(name.repo) / "refs" / name.revision


def _read_ref(name: HubName) -> str | None:
    if re.fullmatch(r"[0-9a-f]{40}", name.revision):
        return name.revision
    with suppress(OSError):
        return _ref(name).read_text().strip()
    return None


def _list_files(name: HubName) -> tuple[str, dict[str, HubFile]]:
    from huggingface_hub import errors, list_repo_tree, model_info
    from huggingface_hub.hf_api import RepoFile

    files, cache = {}, repo_folder(name.repo)
    with asking_hub(name.repo):
        try:
            commit = str(model_info(name.repo, revision=name.revision).sha)
        except errors.RevisionNotFoundError:
            raise UserError(f"{name.repo} has no branch, tag or commit {name.revision}") from None
        for each in list_repo_tree(name.repo, recursive=True, revision=commit):
            if isinstance(each, RepoFile):
                # A blob may have been downloaded for another commit.
                blob = cache / "blobs" / (each.lfs.sha256 if each.lfs else each.blob_id)
                copies = cache / "snapshots" / commit / each.path, blob
                local = next((copy for copy in copies if copy.is_file()), None)
                files[each.path] = HubFile(name.repo, commit, each.path, each.size, local)
    return commit, files


def _list_cached(repo: str, commit: str) -> dict[str, HubFile]:
    folder = repo_folder(repo) / "snapshots" / commit
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: HubFile(repo, commit, name, p.stat().st_size, p) for name, p in paths.items()}

"""A stand-in for the Hugging Face Hub on loopback: the few routes that downloads use."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

TOKEN = "hf_stand_in"
LARGE = ".safetensors", ".gguf"
ROUTES = {
    "info": r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?()",
    "tree": r"/api/models/([^/]+/[^/]+)/tree/([^/]+)()",
    "file": r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)",
    "stored": r"/storage/([^/]+/[^/]+)/([^/]+)/(.+)",
}


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.cache = f"http://127.0.0.1:{self.server_port}", home / "hub"
        self.commits, self.refs, self.gated = {}, {}, set()
        self.requests = []
        self.sent = []  # (path, start, stop) of the large files
        self.has_ranges = True
        self.allow = lambda size: size  # how many bytes of an answer to send; None for an error

    def push(self, repo, folder, branch="main"):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr([(n, digest(d)) for n, d in files.items()]).encode()).hexdigest()
        self.commits[commit] = files
        self.refs.setdefault(repo, {}).update({branch: commit, commit: commit})
        return commit

    @property
    def bytes_sent(self):
        return sum(stop - start for _, start, stop in self.sent)

    def cached_weights(self):
        return sorted(path.name for path in self.cache.rglob("*") if path.suffix in LARGE)


def digest(data):
    return hashlib.sha256(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path).path
        hub.requests.append(url)
        matches = ((kind, re.fullmatch(pattern, url)) for kind, pattern in ROUTES.items())
        route, match = next((each for each in matches if each[1]), (None, None))
        if not match or match[1] not in hub.refs:
            return self.refuse(401, "RepoNotFound")
        repo, path = match[1], unquote(match[3])
        if not (commit := hub.refs[repo].get(unquote(match[2] or "main"))):
            return self.refuse(404, "RevisionNotFound")
        files = hub.commits[commit]
        if route == "info":
            siblings = [{"rfilename": name} for name in files]
            return self.answer(json.dumps({"id": repo, "sha": commit, "siblings": siblings}))
        if route == "tree":
            return self.answer(json.dumps([entry(*each) for each in files.items()]))
        if repo in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.refuse(401, "GatedRepo")
        if path not in files:
            return self.refuse(404, "EntryNotFound")
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digest(files[path])}"'}
        if not path.endswith(LARGE) or self.command == "HEAD":
            return self.answer(files[path], headers=headers)
        if route == "file":  # as the Hub sends them on to its storage
            return self.answer("", 302, {"Location": f"/storage/{repo}/{commit}/{match[3]}"})
        return self.send_weights(path, files[path])

    def do_HEAD(self):
        self.do_GET()

    def send_weights(self, path, data):
        hub, start, stop, headers = self.server, 0, len(data), {}
        if wanted := hub.has_ranges and re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            start, stop = int(wanted[1]), min(int(wanted[2] or stop) + 1, stop)
            headers = {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
        if (allowed := hub.allow(stop - start)) is None:
            return self.refuse(400, "Trouble")
        hub.sent.append((path, start, start + allowed))
        return self.answer(data[start:stop], 206 if wanted else 200, headers, allowed)

    def refuse(self, status, code):
        self.answer(json.dumps({"error": code}), status, {"X-Error-Code": code})

    def answer(self, body, status=200, headers=None, limit=None):
        body = body.encode() if isinstance(body, str) else body
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[:limit])

    def log_message(self, *_):
        pass


def entry(path, data):
    lfs = {"oid": digest(data), "size": len(data), "pointerSize": 134}
    own = {"type": "file", "path": path, "size": len(data), "oid": digest(data)}
    return own | {"lfs": lfs, "oid": "0" * 40} if path.endswith(LARGE) else own


@contextmanager
def serving(home, monkeypatch):
    with Hub(home) as hub:
        variables = {"HF_HOME": home, "HF_HUB_CACHE": hub.cache, "HF_ENDPOINT": hub.url}
        variables |= {"HF_TOKEN_PATH": home / "token", "HF_HUB_DISABLE_TELEMETRY": 1}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
            monkeypatch.setattr(constants, name.replace("HF_END", "END"), str(value))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()

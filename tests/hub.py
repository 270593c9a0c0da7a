"""A Hugging Face hub on 127.0.0.1, which answers over HTTP as the source of huggingface_hub expects.

By hand: `python -m tests.hub --port 8765 owner/name=FOLDER ...`, then set HF_ENDPOINT=http://127.0.0.1:8765 and an
HF_HOME of its own. A data set's id is `datasets/owner/name`.
"""

import argparse
import hashlib
import json
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

MEMBER, STRANGER = "hf_member", "hf_stranger"  # tokens with and without access to gated and private repositories
_LARGE = (".safetensors", ".bin", ".model", ".parquet")
_RESOLVE = re.compile(r"/(?P<id>.+?)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(
    r"/api/(?P<kind>models|datasets)/(?P<id>[^/]+/[^/]+)"
    r"(/(?P<call>revision|tree|paths-info)/(?P<revision>[^/]+)(/(?P<path>.+))?)?"
)


class File:
    def __init__(self, path):
        self.path, self.size, self.is_large = path, path.stat().st_size, path.suffix in _LARGE

    @cached_property
    def etag(self):
        """As Git LFS names a large file, and Git any other."""
        if not self.is_large:
            return hashlib.sha1(b"blob %d\0" % self.size + self.path.read_bytes()).hexdigest()
        with self.path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def entry(self, name):
        large = {"lfs": {"oid": self.etag, "size": self.size, "pointerSize": 134}} if self.is_large else {}
        return {"type": "file", "path": name, "size": self.size, "oid": self.etag[:40], **large}


@dataclass
class Repository:
    access: str = "public"  # or gated, or private
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)

    def commit_of(self, revision):
        abbreviated = (commit for commit in self.commits if len(revision) >= 7 and commit.startswith(revision))
        return self.refs.get(revision) or next(abbreviated, None)


@dataclass
class Fault:
    pattern: str
    answer: int | str
    times: float
    headers: dict


class Hub:
    """Large files are redirected to a second port, which stands for the CDN."""

    def __init__(self, port=0):
        self.repositories, self.requests, self.faults = {}, [], []
        self.ranges = True  # some mirrors ignore Range
        self.error_codes = True  # and some answer a missing file with a bare 404
        self.large_bytes_sent = 0
        self.waits = []  # the seconds that `serving` has spared this process
        self.blobs, self.lock = {}, threading.Lock()
        self._servers = [_Server(self, port), _Server(self, 0)]
        self.url, self.cdn = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def publish(self, name, folder, *refs, access="public"):
        """Commit the folder's files, which must not change afterwards, and point `refs` or else main at them."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): File(path) for path in paths}
        commit = hashlib.sha1(repr([name, [(path, file.etag) for path, file in files.items()]]).encode()).hexdigest()
        repository = self.repositories.setdefault(name, Repository())
        repository.access, repository.commits[commit] = access, files
        repository.refs |= dict.fromkeys(refs or ["main"], commit)
        self.blobs |= {file.etag: file for file in files.values()}
        return commit

    def fail(self, pattern, answer, times=float("inf"), headers=None):
        """Answer the requests whose "METHOD /path" holds `pattern` with a status and `headers`.

        Or "cut" their body in half, or "drop" their connection without an answer.
        """
        self.faults.append(fault := Fault(pattern, answer, times, headers or {}))
        return fault

    def fault_for(self, request):
        with self.lock:
            self.requests.append(request)
            for fault in self.faults:
                if fault.times > 0 and re.search(fault.pattern, request):
                    fault.times -= 1
                    return fault
        return None

    def stop(self):
        """From now on, connections are refused."""
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub, port):
        super().__init__(("127.0.0.1", port), _Handler)
        self.hub = hub
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Refusal(Exception):
    def __init__(self, status, code=None, message="", commit=None):
        headers = {"X-Error-Code": code, "X-Error-Message": message, "X-Repo-Commit": commit}
        self.status, self.message, self.headers = status, message, {k: v for k, v in headers.items() if v}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.hub, path = self.server.hub, urlsplit(self.path).path
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.fault = self.hub.fault_for(f"{self.command} {unquote(path)}")
        self.answer = self.fault and self.fault.answer
        if self.answer == "drop":
            return
        with suppress(ConnectionError):  # a reader of headers hangs up early
            try:
                self._route(path)
            except _Refusal as refusal:
                self._send_json({"error": refusal.message}, refusal.status, refusal.headers)

    do_HEAD = do_POST = do_GET

    def _route(self, path):
        if isinstance(self.answer, int):
            self._send_json({"error": ""}, self.answer, self.fault.headers)
        elif path.startswith("/cdn/"):
            self._send_file(self.hub.blobs[path.split("/")[2]], {})
        elif match := _API.fullmatch(path):
            self._api(match)
        elif match := _RESOLVE.fullmatch(path):
            self._resolve(match["id"], unquote(match["revision"]), unquote(match["path"]))
        else:
            raise _Refusal(404)

    def _open(self, name, revision, *, content):
        """Anyone may list a gated repository. A private one looks like one that does not exist."""
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", MEMBER, STRANGER):
            raise _Refusal(401, message="Invalid credentials in Authorization header")
        repository = self.hub.repositories.get(name)
        if repository is None or (repository.access == "private" and token != MEMBER):
            if not token:
                raise _Refusal(401, message="Invalid username or password.")
            raise _Refusal(404, "RepoNotFound", "Repository not found")
        if content and repository.access == "gated" and token != MEMBER:
            raise _Refusal(403 if token else 401, "GatedRepo", f"Access to {name} is restricted.")
        commit = repository.commit_of(revision)
        if commit is None:
            raise _Refusal(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        return commit, repository.commits[commit]

    def _api(self, match):
        name = "datasets/" * (match["kind"] == "datasets") + match["id"]
        commit, files = self._open(name, unquote(match["revision"] or "main"), content=False)
        folders = {str(folder) for file in files for folder in Path(file).parents} - {"."}
        entries = {folder: {"type": "directory", "path": folder, "oid": commit, "size": 0} for folder in folders}
        entries |= {path: file.entry(path) for path, file in files.items()}
        if match["call"] == "paths-info":
            self._send_json([entries[path] for path in parse_qs(self.body.decode())["paths"] if path in entries])
        elif match["call"] == "tree":
            top = Path(unquote(match["path"] or "."))
            if match["path"] and str(top) not in folders:
                raise _Refusal(404, "EntryNotFound", f"{top} does not exist")
            deep = "recursive=true" in self.path.lower()
            below = [path for path in sorted(entries) if top in (Path(path).parents if deep else [Path(path).parent])]
            self._send_json([entries[path] for path in below])
        else:
            self._send_json({"id": match["id"], "sha": commit, "siblings": [{"rfilename": path} for path in files]})

    def _resolve(self, name, revision, path):
        commit, files = self._open(name, revision, content=True)
        if path not in files:
            raise _Refusal(404, "EntryNotFound", "Entry not found", commit) if self.hub.error_codes else _Refusal(404)
        file, headers = files[path], {"X-Repo-Commit": commit}
        if not file.is_large:
            self._send_file(file, headers)
            return
        headers |= {"X-Linked-Etag": f'"{file.etag}"', "X-Linked-Size": file.size}
        self._begin(302, headers | {"Location": f"{self.hub.cdn}/cdn/{file.etag}/{file.path.name}"}, 0)

    def _send_file(self, file, headers):
        headers |= {"ETag": f'"{file.etag}"', "Accept-Ranges": "bytes"}
        start, end = 0, file.size
        asked = self.hub.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked:
            start, end = int(asked[1]), min(end, int(asked[2] or end) + 1)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{file.size}"
        self._begin(206 if asked else 200, headers, end - start)
        left = 0 if self.command == "HEAD" else (end - start) // (2 if self.answer == "cut" else 1)
        with file.path.open("rb") as stream:
            stream.seek(start)
            while chunk := stream.read(min(left, 2**16)):
                self.wfile.write(chunk)
                left -= len(chunk)
                self.hub.large_bytes_sent += len(chunk) * file.is_large

    def _send_json(self, content, status=200, headers=None):
        body = json.dumps(content).encode()
        self._begin(status, {"Content-Type": "application/json", **(headers or {})}, len(body))
        if self.command != "HEAD":
            self.wfile.write(body)

    def _begin(self, status, headers, length):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, str(value))
        self.end_headers()


@contextmanager
def serving(home, patch):
    """A hub that this process uses, with an empty cache in `home`, no token, no waits and no way to any other host.

    The libraries read their environment once, on import, so `patch` (pytest's monkeypatch) sets what they made of it.
    """
    import huggingface_hub
    import transformers.dynamic_module_utils

    hub, sleep, look_up = Hub(), time.sleep, socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1", f"{host} is not the test's hub"
        return look_up(host, *args, **kwargs)

    def skip_wait(seconds):
        hub.waits.append(seconds)
        sleep(min(seconds, 0.001))

    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_ASSETS_CACHE": str(home / "assets"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for api in (huggingface_hub.hf_api.api, transformers.utils.hub.hf_api()):
        patch.setattr(api, "endpoint", hub.url)
    for name, value in settings.items():
        patch.setattr(huggingface_hub.constants, name, value)
    patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(home / "modules"))
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        patch.delenv(name, raising=False)
    patch.setattr(time, "sleep", skip_wait)
    patch.setattr(socket, "getaddrinfo", loopback_only)
    huggingface_hub.close_session()  # and with it any open connection to another hub
    try:
        yield hub
    finally:
        hub.stop()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.hub", description=__doc__)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("repositories", nargs="+", metavar="ID=FOLDER")
    options = parser.parse_args()
    pairs = [given.partition("=")[::2] for given in options.repositories]
    for name, folder in pairs:
        if name.removeprefix("datasets/").count("/") != 1 or not folder or not Path(folder).expanduser().is_dir():
            parser.error(f"{name}={folder} is not owner/name=FOLDER, with a folder that exists")
    hub = Hub(options.port)
    for name, folder in pairs:
        print(name, hub.publish(name, Path(folder).expanduser()))
    print(f"HF_ENDPOINT={hub.url}", flush=True)
    with suppress(KeyboardInterrupt):
        threading.Event().wait()


if __name__ == "__main__":
    main()

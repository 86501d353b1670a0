"""A stand-in for the hub on a loopback port, which the real client talks to. Its one repository is owner/model."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        if "/owner/model" not in path:
            self.answer(b"", 404, {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path and not hub.lists_trees:
            self.answer(b"", 404)
        elif "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(data)} for name, data in hub.files.items()]
            self.answer(json.dumps([file | {"oid": self.etag(file["path"])} for file in listing]).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            self.answer(json.dumps({"id": "owner/model", "sha": hub.main, "siblings": siblings}).encode())
        elif name in hub.gated:
            self.answer(b"", 403, {"X-Error-Code": "GatedRepo"})
        elif wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            hub.ranges.append((name, last + 1 - first))
            data = hub.files[name]
            self.answer(*((data[first : last + 1], 206) if hub.serves_ranges else (data, 200)))
        else:
            commit = hub.main if revision == "main" else revision
            if self.command == "GET":
                hub.downloads.append(name)
                hub.main = hub.pushes_after.get(name, hub.main)
            self.answer(hub.files[name], 200, {"ETag": f'"{self.etag(name)}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET  # noqa: N815

    def etag(self, name):
        return hashlib.sha1(name.encode() + self.server.files[name]).hexdigest()

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client that wanted only a part hangs up
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def running_hub(files, tmp_path, monkeypatch):
    """`downloads` lists the files that were asked for whole, and `ranges` each part as its file and its length."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.requests, server.downloads, server.ranges, server.gated = files, [], [], [], set()
    server.main, server.pushes_after, server.lists_trees, server.serves_ranges = COMMIT, {}, True, True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))  # for child processes
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.chdir(tmp_path)
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

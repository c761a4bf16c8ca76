"""A mock Hugging Face hub that serves local directories. Point HF_ENDPOINT at it.

python -m tests.support.hub FOLDER --repo acme/tiny --host 127.0.0.1 --port 8080 [--token T]

GET /sent gives the bytes of weights that each client's address has been sent.
"""

import argparse
import hashlib
import json
import re
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_CHUNK = 16 << 10
_CALL = re.compile(
    r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/(?P<call>revision|tree)/(?P<revision>[^/]+))?"
)
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/(?P<call>resolve)/(?P<revision>[^/]+)/(?P<name>.+)")


class Hub(ThreadingHTTPServer):
    """As on the real hub, weights come by a redirect to another origin, which needs no token."""

    def __init__(self, folder, repo="acme/tiny", host="127.0.0.1", port=0, token=None):
        super().__init__((host, port), _Handler)
        self.repo, self.token, self.url = repo, token, f"http://{host}:{self.server_port}"
        self.commits, self.branches, self.blobs = {}, {}, {}
        self.requests = []  # (path, headers)
        self.sent = Counter()
        # One for each reply with weights: a status, "cut", "short", or "whole" (ignores Range).
        self.faults = []
        self.silences = []  # seconds before each listing of files
        self.is_gated = False  # if set, files are listed but not served
        self.pause = 0  # seconds after each chunk
        self.flowing = threading.Event()  # while it is clear, weights stop after their first chunk
        self.flowing.set()
        self.store = self.url  # the origin of redirects
        self.commit = self.push(folder)

    def push(self, folder, branch="main"):
        paths = {str(p.relative_to(folder)): p for p in sorted(Path(folder).rglob("*"))}
        files = {name: _entry(name, path) for name, path in paths.items() if path.is_file()}
        self.blobs |= {_digest(entry): Path(folder, name) for name, entry in files.items()}
        commit = hashlib.sha1(json.dumps(files).encode()).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def use(self, monkeypatch, cache):
        """Points this process at the mock. huggingface_hub reads the environment only on import."""
        from huggingface_hub import constants

        address = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": self.url, "HUGGINGFACE_CO_URL_TEMPLATE": address}
        settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_CACHE": cache, "DOWNLOAD_CHUNK_SIZE": _CHUNK}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", self.token or "unused")

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.flowing.set()
        self.shutdown()
        self.server_close()


def _entry(name, path):
    data = path.read_bytes()
    oid = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    entry = {"type": "file", "path": name, "size": len(data), "oid": oid}
    if path.suffix == ".safetensors":
        sha256 = hashlib.sha256(data).hexdigest()
        entry["lfs"] = {"oid": sha256, "size": len(data), "pointerSize": 134}
    return entry


def _digest(entry):
    return entry.get("lfs", entry)["oid"]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((path, self.headers))
        found = _CALL.fullmatch(path) or _FILE.fullmatch(path)
        is_allowed = not hub.token or self.headers["Authorization"] == f"Bearer {hub.token}"
        with suppress(ConnectionError):
            if path == "/sent":
                self._reply(200, json.dumps(hub.sent).encode())
            elif path.startswith("/blobs/"):
                self._send_weights(hub.blobs[path.removeprefix("/blobs/")].read_bytes())
            elif found and found["repo"] == hub.repo and is_allowed:
                self._answer(found)
            else:
                self._reply(401, headers={"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass

    def _answer(self, found):
        hub, revision = self.server, unquote(found["revision"] or "main")
        commit = hub.branches.get(revision, revision)
        if (files := hub.commits.get(commit)) is None:
            self._reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif found["call"] == "tree":
            time.sleep(hub.silences.pop(0) if hub.silences else 0)
            self._reply(200, json.dumps(list(files.values())).encode())
        elif found["call"] != "resolve":
            self._reply(200, json.dumps({"id": hub.repo, "sha": commit}).encode())
        elif hub.is_gated:
            self._reply(403, headers={"X-Error-Code": "GatedRepo"})
        elif not (entry := files.get(unquote(found["name"]))):
            self._reply(404, headers={"X-Error-Code": "EntryNotFound"})
        else:
            self._send_file(entry, commit)

    def _send_file(self, entry, commit):
        hub, digest = self.server, _digest(entry)
        headers = {"X-Repo-Commit": commit, "X-Linked-ETag": digest}
        if "lfs" in entry:
            headers |= {"X-Linked-Size": entry["size"], "Location": f"{hub.store}/blobs/{digest}"}
            self._reply(302, headers=headers)
        else:
            self._reply(200, hub.blobs[digest].read_bytes(), headers)

    def _send_weights(self, data):
        hub, fault = self.server, None
        with suppress(IndexError):
            fault = hub.faults.pop(0)
        if isinstance(fault, int):
            return self._reply(fault)
        if fault == "short":
            return self._reply(200, data[:-1])
        start = 0 if fault == "whole" else int((self.headers["Range"] or "bytes=0-")[6:-1])
        where = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        self._reply(206 if start else 200, headers=where | {"Content-Length": len(data) - start})
        for at in range(start, start + 1 if fault == "cut" else len(data), _CHUNK):
            hub.sent[self.client_address[0]] += len(chunk := data[at : at + _CHUNK])
            self.wfile.write(chunk)
            time.sleep(hub.pause)
            hub.flowing.wait()
        return None

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--repo", default="acme/tiny")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--token")
    parser.add_argument("--pause", type=float, default=0, help="seconds after each 16 KiB")
    given = parser.parse_args()
    hub = Hub(given.folder, given.repo, given.host, given.port, given.token)
    hub.pause = given.pause
    print(hub.url, hub.commit, flush=True)
    hub.serve_forever()


if __name__ == "__main__":
    main()

"""hf:// against a stand-in for the Hub on the loopback address."""

import hashlib
import http.server
import json
import threading
import urllib.parse
from collections import Counter

import fsspec
import pytest

import torch_loaders as tl
from tests.s3 import HOST

URL = "hf://datasets/me/corpus/data"
LINE = json.dumps({"text": "x" * 9000}).encode() + b"\n"


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, those over a megabyte by a redirect, as the Hub does with large files."""

    def do_GET(self):
        path, files = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path), self.server.files
        name = path.rpartition("/")[2]
        if path.startswith("/api/"):
            self.server.asked["api"] += 1
            listing = [self.entry(*pair) for pair in files.items()]
            folder = [{"type": "directory", "oid": "0" * 40, "path": "data"}]
            answer = {"id": "me/corpus"} if "/tree/" not in path else listing if name == "data" else folder
            return self.reply(200, json.dumps(answer).encode())
        entry = self.entry(name, files[name])
        if "/resolve/" in path:
            self.server.asked["resolve"] += 1
            if self.server.status:
                return self.reply(self.server.status, b"", {"X-Error-Code": "GatedRepo"})
            if "lfs" in entry:
                return self.reply(302, b"", {"Location": f"/cdn/{name}", "X-Linked-Etag": f'"{entry["lfs"]["oid"]}"'})
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        tag = "of the store" if "lfs" in entry else entry["oid"]
        headers = {"Content-Range": f"bytes {first}-{last}/{entry['size']}", "ETag": f'"{tag}"'}
        return self.reply(206, files[name][first : last + 1], headers)

    def entry(self, name, data):
        digest = hashlib.sha256(data[:99]).hexdigest()
        large = {"lfs": {"oid": digest, "size": len(data), "pointerSize": 130}} if len(data) > 2**20 else {}
        return {"type": "file", "path": f"data/{name}", "size": len(data), "oid": digest[:40], **large}

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("NO_PROXY", HOST)
    monkeypatch.setenv("no_proxy", HOST)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with http.server.ThreadingHTTPServer((HOST, 0), Hub) as server:
        server.files, server.asked, server.status = {"0.jsonl": LINE, "1.jsonl": LINE * 2500}, Counter(), None
        server.options = {"endpoint": f"http://{HOST}:{server.server_port}", "token": False}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("path", ["/1.jsonl", "/*.jsonl"])
def test_reading_costs_no_more_requests_than_fsspec(path, cached, hub):
    with fsspec.open_files(URL + path if "*" in path else [URL + path], **hub.options) as files:
        lines = sum(piece.count(b"\n") for file in files for piece in iter(lambda f=file: f.read(8 << 20), b""))
    theirs, hub.asked = hub.asked, Counter()
    pipe = tl.read_jsonl(URL + path, storage_options=hub.options)
    assert sum(1 for _ in (pipe.cache() if cached else pipe)) == lines
    # A cache reads a file once for its key and once for its rows.
    assert hub.asked["api"] <= theirs["api"] and hub.asked["resolve"] <= (1 + cached) * theirs["resolve"]


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_not_retried(status, hub):
    hub.status = status
    with pytest.raises(tl.DataError, match=rf"0\.jsonl: cannot be read: .*{status}"):
        list(tl.read_jsonl(f"{URL}/0.jsonl", storage_options=hub.options))
    assert hub.asked["resolve"] == 1


@pytest.mark.parametrize("lines", [1, 200])
def test_a_commit_during_a_pass_is_noticed(lines, hub):
    hub.files["1.jsonl"] = LINE * lines
    rows = iter(tl.read_jsonl(URL, storage_options=hub.options))
    next(rows)
    hub.files["1.jsonl"] = LINE.replace(b"x", b"y") * lines
    with pytest.raises(tl.DataError, match=r"1\.jsonl: the object has changed"):
        next(rows)

"""A mock of Hugging Face's hub on the loopback interface, with one repository."""

import hashlib
import json
import re
import socket
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

NAME = "owner/model"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mock = self.server
        mock.requests.append((self.command, self.path, self.headers["Range"]))
        time.sleep(mock.delay)
        files = {p.relative_to(mock.root).as_posix(): p for p in mock.root.rglob("*.*")}
        name = re.sub(f"^/{NAME}/resolve/[^/]+/", "", self.path)
        if mock.requests.count(mock.requests[-1]) <= mock.busy:
            self.reply(429, b"")
        elif self.path == f"/api/models/{NAME}":
            self.reply(200, json.dumps({"siblings": [{"rfilename": n} for n in files]}).encode())
        elif self.path.startswith(f"/api/models/{NAME}/tree/"):
            sizes = {name: path.stat().st_size for name, path in files.items()}
            tree = [{"type": "file", "path": n, "size": s, "oid": "0"} for n, s in sizes.items()]
            self.reply(200, json.dumps(tree).encode())
        elif name in mock.redirects:
            self.reply(302, b"", Location=mock.redirects[name])
        elif name in files and name not in mock.forbidden:
            self.send_file(name, files[name].read_bytes())
        else:
            self.reply(403 if name in files else 404, b"")

    do_HEAD = do_GET

    def send_file(self, name, data):
        mock, status, headers = self.server, 200, {}
        if self.headers["Range"] and mock.ranges:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
            status, data = 206, data[first : last + 1]
        elif self.command == "GET" and mock.stalls:
            mock.stalled.set()
            mock.closing.wait()
        if self.command == "GET":
            mock.sent[name] += len(data)
        self.reply(status, data, **headers)

    def reply(self, status, body, **headers):
        with suppress(ConnectionError):  # a client may leave once it has the start
            self.send_response(status)
            headers |= {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": self.server.commit}
            for key, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    def log_message(self, *_):
        pass


def point_at(endpoint, monkeypatch):
    """What HF_ENDPOINT would have done when the library was imported."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)


def loopback_only(host, *args, look_up=socket.getaddrinfo, **options):
    assert host == "127.0.0.1", f"the test tried to reach {host}"
    return look_up(host, *args, **options)


@contextmanager
def serving(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.delay = tmp_path / "repository", 0
    server.requests, server.redirects, server.forbidden = [], {}, set()
    server.commit, server.ranges, server.sent = "a" * 40, True, Counter()
    server.busy = 0  # how many times each request is turned away
    server.stalls, server.stalled, server.closing = False, threading.Event(), threading.Event()
    server.root.mkdir()
    monkeypatch.chdir(tmp_path)
    point_at(f"http://127.0.0.1:{server.server_port}", monkeypatch)
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def fetched(mock):
    """The files that were asked for whole."""
    paths = [path for method, path, part in mock.requests if method == "GET" and not part]
    return {path.partition("/resolve/main/")[2] for path in paths if "/resolve/" in path}

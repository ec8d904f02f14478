"""A web server on the loopback address, which also answers as the Hugging Face hub does."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: By path: bytes, or a function that gives (status, headers, body).
        self.files = {}
        #: By `owner/name` or `owner/name@revision`: the files' bytes by their names.
        self.repositories = {}
        #: The method, path and headers of each request.
        self.requests = []

    def add(self, name, content):
        self.files[f"/{name}"] = content
        return f"{self.url}/{name}"

    def downloads(self):
        gets = [path for method, path, _ in self.requests if method == "GET"]
        return [path.rpartition("/")[2] for path in gets if not path.startswith("/api/")]

    def answer(self, path):
        if (content := self.files.get(path)) is not None:
            return content() if callable(content) else _whole(content)
        asked = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        if not (
            asked := asked or re.fullmatch(r"/([^/]+/[^/]+)/resolve/(refs/pr/.|[^/]+)/(.+)", path)
        ):
            return 404, {}, b""
        name, revision, file = asked.groups()
        if name not in self.repositories:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        files = self.repositories.get(name if revision in (None, "main") else f"{name}@{revision}")
        if files is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        if not file:
            siblings = [{"rfilename": each} for each in files]
            return _whole(json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode())
        if file not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        etag = hashlib.sha1(files[file]).hexdigest()
        return _whole(files[file], {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})


def _whole(body, headers=()):
    return 200, {"Content-Length": len(body), **dict(headers)}, body


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        self.server.requests.append((self.command, path, self.headers))
        status, headers, body = self.server.answer(path)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()

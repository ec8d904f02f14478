"""`open_url`, against a server of the test's own on the loopback address."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import torchtfutil
from torchtfutil.compat.scripts.library.downloads import is_url, open_url
from torchtfutil.storage import downloader


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Takes the answers to give in turn, as (status, body, bytes left out), and gives the URL."""
    answers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, missing = answers.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body) + missing))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("DNNLIB_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(downloader, "_PAUSE_SECONDS", 0)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield lambda *given: answers.extend(given) or f"http://127.0.0.1:{server.server_port}/n.pkl"
        server.shutdown()
    assert not answers


def read(*args, **kwargs):
    with open_url(*args, **kwargs) as file:
        return file.read()


def test_a_download_is_retried_and_then_cached(serve, tmp_path):
    url = serve((503, b"", 0), (200, b"wei", 4), (200, b"weights", 0), (200, b"newer", 0))
    assert read(url) == read(url) == b"weights"
    assert read(url, cache=False) == b"newer"
    name = f"{hashlib.md5(url.encode()).hexdigest()}_n.pkl"
    assert open_url(url, return_filename=True) == str(tmp_path / "cache" / "downloads" / name)


def test_what_dnnlib_cached_is_found(serve, tmp_path):
    url = serve()
    (tmp_path / f"{hashlib.md5(url.encode()).hexdigest()}_any name").write_bytes(b"old")
    assert read(url, cache_dir=".") == b"old"


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([(404, b"", 0)], "404"),
        ([(200, b"\n<!DOCTYPE html>", 0)], "web page"),
        ([(200, b"wei", 4)] * 2, "stopped after 3 bytes"),
    ],
)
def test_a_failed_download_leaves_nothing(answers, message, serve, tmp_path):
    with pytest.raises(torchtfutil.Error, match=message):
        open_url(serve(*answers), num_attempts=2)
    assert not list(tmp_path.iterdir())


def test_paths_and_file_urls(tmp_path):
    (path := tmp_path / "a b").write_bytes(b"here")
    assert read(path) == read(path.as_uri()) == read("file:///a b") == b"here"
    assert [is_url(path.as_uri(), allowed) for allowed in (False, True)] == [False, True]
    with pytest.raises(torchtfutil.Error, match="Cannot read absent"):
        open_url("absent")

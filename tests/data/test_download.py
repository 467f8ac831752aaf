"""Downloads, from a server on this machine."""

import hashlib
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cifar_files import parquet
from huggingface_hub import constants

from cnnvit.data.cache import prepare
from cnnvit.data.sources import download
from cnnvit.errors import Refusal


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `files` by path, like the Hub. Its first `breaks` answers stop half way."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if (whole := served.files.get(self.path)) is None:
                return self.send_error(404)
            asked = self.headers.get("Range", "bytes=0-") if served.resumes else "bytes=0-"
            body = whole[(start := int(asked.removeprefix("bytes=").rstrip("-"))) :]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(whole).hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()
            if self.command == "GET":
                served.starts.append(start)
                breaks = len(served.starts) <= served.breaks
                self.wfile.write(body[: len(body) // 2] if breaks else body)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    def only_here(host, *rest, look_up=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"{host} was asked")
        return look_up(host, *rest, **options)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.starts, served.breaks, served.resumes = {}, [], 0, True
        served.address = f"http://127.0.0.1:{served.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", served.address)
        monkeypatch.setattr(socket, "getaddrinfo", only_here)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(download, "PAUSE_SECONDS", 0)
        threading.Thread(target=served.serve_forever, args=(0.02,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.mark.parametrize(("resumes", "starts"), [(True, [0, 2**19, 3 * 2**18]), (False, [0] * 3)])
def test_a_download_goes_on_after_a_break(server, tmp_path, resumes, starts):
    body = server.files["/a.zip"] = os.urandom(2**20)
    server.breaks, server.resumes = 2, resumes
    download.fetch({f"{server.address}/a.zip": f"md5:{hashlib.md5(body).hexdigest()}"}, tmp_path)
    assert (tmp_path / "a.zip").read_bytes() == body and server.starts == starts


def test_a_download_that_always_breaks_ends(server, tmp_path):
    server.files["/a.zip"], server.breaks, server.resumes = bytes(2**20), 100, False
    with pytest.raises(Refusal, match="half of one"):
        download.fetch({f"{server.address}/a.zip": None}, tmp_path)
    assert len(server.starts) == download.TRIES and not list(tmp_path.iterdir())


@pytest.fixture
def cifar10_hub(server, tmp_path, monkeypatch):
    folder = parquet(tmp_path / "served")
    for name in download.HUB_FILES:
        path = f"/datasets/uoft-cs/cifar10/resolve/main/plain_text/{name}"
        server.files[path] = (folder / name).read_bytes()
    hashes = tuple(hashlib.sha256(body).hexdigest() for body in server.files.values())
    monkeypatch.setattr(download, "CIFAR10_SHA256", hashes)
    return server


def test_cifar10_comes_from_the_hub_once_unless_it_is_damaged(cifar10_hub, tmp_path):
    copy = download.hub_cifar10(tmp_path)
    assert download.hub_cifar10(tmp_path) == copy and len(cifar10_hub.starts) == 2
    (copy / download.HUB_FILES[0]).write_bytes(b"damaged")
    assert not download.is_hub_cifar10(copy)
    assert download.is_hub_cifar10(download.hub_cifar10(tmp_path))


def test_the_hubs_copy_is_known_as_cifar10(cifar10_hub, tmp_path, monkeypatch):
    monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / "cache"))
    assert prepare("cifar10", 32).name == "cifar10" and len(cifar10_hub.starts) == 2


@pytest.mark.parametrize("body", [None, b"other images"])
def test_a_hub_that_fails_leaves_cifar10_to_its_authors(cifar10_hub, tmp_path, capsys, body):
    cifar10_hub.files = dict.fromkeys(cifar10_hub.files, body)
    assert download.hub_cifar10(tmp_path) is None
    assert "its authors' host is asked" in capsys.readouterr().err
    assert len(cifar10_hub.starts) == (2 if body else 0)

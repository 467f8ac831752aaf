"""Downloads, from a server on this machine."""

import hashlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from cifar_files import cifar10, packed, parquet
from huggingface_hub import constants

from cnnvit.data.cache import prepare
from cnnvit.data.dataset import open_dataset
from cnnvit.data.sources import download
from cnnvit.errors import Refusal
from cnnvit.study.datasets import ARCHIVES, BUILT_IN
from cnnvit.study.recipe import Recipe


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `files` by path, like the Hub. Its first `breaks` answers stop half way, or stall."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            whole = served.files.get(self.path)
            if whole is None:
                return self.send_error(404)
            start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
            body = whole[start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(whole).hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()
            if self.command == "GET":
                served.asked.append(self.path.rpartition("/")[2])
                if len(served.asked) > served.breaks:
                    self.wfile.write(body)
                elif served.stalls:
                    finished.wait(30)
                else:
                    self.wfile.write(body[: len(body) // 2])

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    def only_here(host, *rest, look_up=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"{host} was asked")
        return look_up(host, *rest, **options)

    finished = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.asked, served.breaks, served.stalls = {}, [], 0, False
        served.address = f"http://127.0.0.1:{served.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", served.address)
        monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(socket, "getaddrinfo", only_here)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(download, "ARCHIVE_URL", f"{served.address}/cifar-100-python.tar.gz")
        threading.Thread(target=served.serve_forever, args=(0.02,), daemon=True).start()
        yield served
        finished.set()
        served.shutdown()


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """Serves three classes as if they were CIFAR-100."""
    folder = parquet(tmp_path / "served")
    pinned = prepare(str(folder), 32).model_copy(update={"name": "cifar100"})
    monkeypatch.setitem(BUILT_IN, "cifar100", pinned)
    monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / "another-cache"))
    for name in download.HUB_FILES:
        path = f"/datasets/uoft-cs/cifar100/resolve/main/cifar100/{name}"
        server.files[path] = (folder / name).read_bytes()
    return server


def test_six_jobs_on_an_empty_cache_download_once(hub):
    with ThreadPoolExecutor(6) as jobs:
        (name,) = set(jobs.map(prepare, ["cifar100"] * 6, [32] * 6))
    assert len(open_dataset(name, Recipe()).splits["test"]) == 6
    assert hub.asked == list(download.HUB_FILES)


@pytest.mark.fault
def test_a_download_from_the_hub_goes_on_after_a_break(hub):
    hub.breaks = 1
    assert prepare("cifar100", 32).name == "cifar100"
    assert len(hub.asked) == 3


@pytest.mark.parametrize("fault", ["page", "half", "stall", "other images"])
@pytest.mark.fault
def test_a_failed_download_says_how_to_go_on(hub, tmp_path, monkeypatch, fault):
    if fault == "page":
        hub.files = dict.fromkeys([*hub.files, "/cifar-100-python.tar.gz"], b"<html>Sign in</html>")
    elif fault == "other images":
        BUILT_IN["cifar100"] = BUILT_IN["cifar100"].model_copy(update={"digest": "0" * 64})
    else:
        hub.files = {"/cifar-100-python.tar.gz": packed(tmp_path / "packed").read_bytes()}
        hub.breaks, hub.stalls = 100, fault == "stall"
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", (3, 0.3))
    with pytest.raises(Refusal, match=r"(?s)--data PATH.*cnnvit run demo"):
        prepare("cifar100", 32)
    assert hub.asked
    assert [path for path in tmp_path.glob("another-cache/*/*") if path.is_dir()] == []


def test_the_authors_archive_serves_where_the_hub_does_not(hub, tmp_path, monkeypatch):
    body = packed(tmp_path / "packed").read_bytes()
    hub.files = {"/cifar-100-python.tar.gz": body}
    monkeypatch.setattr(download, "ARCHIVE_HASH", f"md5:{hashlib.md5(body).hexdigest()}")
    assert prepare("cifar100", 32).name == "cifar100"


def test_an_archive_is_downloaded_once_and_known_by_its_checksum(server, tmp_path, monkeypatch):
    served = cifar10(tmp_path / "served")
    server.files[f"/{served.name}"] = served.read_bytes()
    url = f"{server.address}/{served.name}"
    monkeypatch.setitem(ARCHIVES, "cifar10", (url, "0" * 32))
    with pytest.raises(Refusal, match=r"(?s)does not match.*--data PATH"):
        prepare("cifar10", 32)
    monkeypatch.setitem(ARCHIVES, "cifar10", (url, hashlib.md5(served.read_bytes()).hexdigest()))
    assert {prepare(data, 32).name for data in ("cifar10", "cifar10", str(served))} == {"cifar10"}
    assert server.asked == [served.name] * 2


def test_an_earlier_edition_of_the_cache_serves_only_built_in_data(hub, tmp_path, monkeypatch):
    own = str(cifar10(tmp_path / "own"))
    with monkeypatch.context() as patch:
        patch.setattr("cnnvit.data.cache.EDITION", "earlier")
        split = open_dataset(prepare("cifar100", 32), Recipe()).split_digest
    folder = tmp_path / f"another-cache/images-v2/{BUILT_IN['cifar100'].digest[:16]}-32px"
    for index in (folder / "train.npz", folder / "test.npz"):  # as the first release wrote them
        with np.load(index) as stored:
            kept = {key: stored[key] for key in ("labels", "hashes")}
        np.savez(index, **kept)
    assert open_dataset(prepare("cifar100", 32), Recipe()).split_digest == split
    assert hub.asked == list(download.HUB_FILES)

    monkeypatch.delitem(BUILT_IN, "cifar100")
    with monkeypatch.context() as patch:
        patch.setattr("cnnvit.data.cache.EDITION", "earlier")
        patch.setattr("cnnvit.data.decoding.resize", lambda pixels, _: pixels * 0)
        prepare(own, 32)
    assert open_dataset(prepare(own, 32), Recipe()).splits["test"].images.any()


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
    assert download.hub_cifar10(tmp_path) == copy and len(cifar10_hub.asked) == 2
    (copy / download.HUB_FILES[0]).write_bytes(b"damaged")
    assert not download.is_hub_cifar10(copy)
    assert download.is_hub_cifar10(download.hub_cifar10(tmp_path))


def test_the_hubs_copy_is_known_as_cifar10(cifar10_hub):
    assert prepare("cifar10", 32).name == "cifar10" and len(cifar10_hub.asked) == 2


@pytest.mark.parametrize("body", [None, b"other images"])
def test_a_hub_that_fails_leaves_cifar10_to_its_authors(cifar10_hub, tmp_path, capsys, body):
    cifar10_hub.files = dict.fromkeys(cifar10_hub.files, body)
    assert download.hub_cifar10(tmp_path) is None
    assert "its authors' host is asked" in capsys.readouterr().err
    assert len(cifar10_hub.asked) == (2 if body else 0)

"""Checkpoints, fetched from a local stand-in for the Hub."""

import hashlib
import socket
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import timm
import torch
from helpers import command
from huggingface_hub import constants
from safetensors.torch import save

from cnnvit.errors import OFFLINE, Refusal
from cnnvit.models.hub import fetch, is_fetched
from cnnvit.models.libraries import published_weights

REPOSITORY = "timm/test_vit.r160_in1k"
FOLDER = f"/{REPOSITORY}/resolve/main"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        body = self.server.files.get(self.path)
        status = next(self.server.errors, 404 if body is None else 200)
        self.send_response(status)
        self.send_header("X-Repo-Commit", "0" * 40)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        if status != 200:
            body = b""
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def do_CONNECT(self):
        self.send_error(407)

    def log_message(self, *_):
        pass


def point_at(monkeypatch, address):
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    huggingface_hub.close_session()  # the next one reads the proxy settings again


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `files` by path, once it has answered with each status in `errors`."""
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {f"{FOLDER}/model.safetensors": b"weights"}
        server.requests, server.errors, server.pauses = [], iter(()), []
        server.address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(time, "sleep", server.pauses.append)
        point_at(monkeypatch, server.address)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def test_a_cached_checkpoint_loads_without_a_request(hub):
    published = timm.create_model("test_vit").state_dict()
    hub.files = {f"{FOLDER}/model.safetensors": save(published)}
    assert not is_fetched(REPOSITORY)
    fetch(REPOSITORY)
    hub.requests.clear()
    loaded = published_weights("timm", "test_vit", "r160_in1k", 160)
    torch.testing.assert_close(loaded, dict(published), rtol=0, atol=0)
    assert is_fetched(REPOSITORY) and not hub.requests


def test_a_repository_without_safetensors_gives_its_other_file(hub):
    hub.files = {f"{FOLDER}/pytorch_model.bin": b"older weights"}
    assert fetch(REPOSITORY).read_bytes() == b"older weights"


def test_offline_fails_without_a_pause_and_is_not_remembered(hub, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_at(monkeypatch, f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(Refusal, match=r"from 127\.0\.0\.1 \(ConnectError"):
            fetch(REPOSITORY)
    assert not hub.pauses and not constants.HF_HUB_OFFLINE
    point_at(monkeypatch, hub.address)
    assert fetch(REPOSITORY).read_bytes() == b"weights"


def test_a_rate_limit_is_waited_out_or_named(hub):
    hub.errors = iter([429] * 100)
    with pytest.raises(Refusal, match="HTTP 429: too many requests"):
        published_weights("timm", "test_vit", "r160_in1k", 160)
    hub.errors = iter([429] * 3)
    assert fetch(REPOSITORY).read_bytes() == b"weights"


def test_a_proxy_that_refuses_is_named_without_its_password(hub, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://me:secret@127.0.0.1:{hub.server_port}")
    point_at(monkeypatch, f"https://127.0.0.1:{hub.server_port}")
    with pytest.raises(Refusal, match=r"through the proxy \(ProxyError: 407") as refusal:
        fetch(REPOSITORY)
    assert "secret" not in str(refusal.value)


def test_a_certificate_is_named_until_it_is_trusted(hub, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    try:
        command("openssl", *request.split(), "-keyout", key, "-out", certificate, check=True)
    except FileNotFoundError:
        pytest.skip("needs openssl")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    hub.socket = context.wrap_socket(hub.socket, server_side=True)
    point_at(monkeypatch, f"https://127.0.0.1:{hub.server_port}")
    with pytest.raises(Refusal, match=r"(?i)certificate"):
        fetch(REPOSITORY)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    huggingface_hub.close_session()
    assert fetch(REPOSITORY).read_bytes() == b"weights"


def test_the_advice_for_working_offline_leaves_the_token_behind():
    (folder,) = (word for word in OFFLINE.split() if word.startswith("~"))
    assert folder == "~/.cache/huggingface/hub"

"""Other machines, simulated: Windows' files, odd GPUs, and the set-up script."""

import hashlib
import importlib.util
import io
import socket
import sys
import threading
import time
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, command, train
from huggingface_hub import constants
from torch import nn

from cnnvit import lock
from cnnvit.data.augment import normalise
from cnnvit.data.cache import prepare
from cnnvit.errors import Refusal
from cnnvit.records.files import read_sealed, write_atomic, write_sealed
from cnnvit.records.formats import Progress
from cnnvit.records.store import Store
from cnnvit.training import device
from cnnvit.training.fast.layers import place

GIB = 2**30


def deny(monkeypatch, method, times, name="progress.json"):
    """As Windows does while another process has the file open."""
    real, left = getattr(Path, method), iter(range(times))

    def denied(path, *arguments):
        if name in path.name and next(left, None) is not None:
            raise PermissionError(13, "Access is denied")
        return real(path, *arguments)

    monkeypatch.setattr(Path, method, denied)
    monkeypatch.setattr(lock, "PAUSES", (0,) * len(lock.PAUSES))


@pytest.mark.parametrize("method", ["replace", "read_bytes"])
def test_a_file_that_is_briefly_open_elsewhere_is_waited_for(tmp_path, monkeypatch, method):
    deny(monkeypatch, method, 3)
    progress = Progress(step=1, steps=2, seconds_per_step=1)
    write_sealed(tmp_path / "progress.json", progress)
    assert read_sealed(tmp_path / "progress.json", Progress) == progress


def test_a_file_that_stays_open_is_kept_and_named(tmp_path, monkeypatch):
    (path := tmp_path / "results.csv").write_bytes(b"old")
    deny(monkeypatch, "replace", 100, path.name)
    with pytest.raises(Refusal, match=r"results\.csv: Access is denied"):
        write_atomic(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_progress_never_ends_a_run(study, tmp_path, monkeypatch):
    deny(monkeypatch, "replace", 10**6)
    deny(monkeypatch, "read_bytes", 10**6)
    job = (store := Store(tmp_path)).jobs(study.on([prepare("digits", study.recipe.image_size)]))[0]
    run = train(job, store)
    assert run.is_complete and run.progress() is None


def gpus(monkeypatch, capabilities, built="sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)


@pytest.mark.parametrize(
    ("capability", "built", "build"),
    [
        ((7, 0), "sm_75 sm_80 compute_120", "cu126"),
        ((6, 0), "sm_75 sm_80", "cu126"),
        ((12, 0), "sm_50 sm_90", "cu130"),
    ],
)
def test_a_gpu_without_kernels_is_refused_with_its_build(monkeypatch, capability, built, build):
    gpus(monkeypatch, [capability], built)
    with pytest.raises(Refusal, match=f"(?s)no kernels for the Card.*whl/{build}$"):
        device.choose_machine()
    assert device.choose_machine("cpu").device.type == "cpu"


@pytest.mark.parametrize(
    ("capabilities", "built", "usable"),
    [
        ([(8, 9)], "sm_86", ["cuda:0"]),
        ([(12, 1)], "sm_90a compute_90", ["cuda:0"]),
        ([(9, 4)], "gfx90a gfx942", ["cuda:0"]),
        ([(6, 1), (10, 0)], "sm_75 sm_100", ["cuda:1"]),
    ],
)
def test_gpus_with_kernels_are_used(monkeypatch, capabilities, built, usable):
    gpus(monkeypatch, capabilities, built)
    assert device.devices() == usable


def test_an_old_driver_is_named_before_the_cpu_is_used(monkeypatch, capsys):
    def too_old():
        told = "CUDA initialization: The NVIDIA driver on your system is too old (found version 1)"
        warnings.warn(f"{told}. Please update it.", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", too_old)
    assert device.choose_machine().device.type != "cuda"
    told = capsys.readouterr().out
    assert "GPU is not used" in told and "too old" in told and "whl/cu126" in told


@pytest.mark.parametrize("has_gpu", [True, False])
def test_a_build_without_cuda_is_named_only_beside_a_gpu(monkeypatch, capsys, has_gpu):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(device.shutil, "which", lambda _: has_gpu)
    device.devices()
    assert ("lacks CUDA" in capsys.readouterr().out) == has_gpu


def test_an_apple_gpu_gets_contiguous_images_and_weights(monkeypatch):
    images, statistics = torch.rand(2, 4, 4, 3), torch.ones(2, 3)
    elsewhere = normalise(images, statistics)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    there = normalise(images, statistics)
    assert there.is_contiguous() and not elsewhere.is_contiguous() and there.equal(elsewhere)

    class Apple(str):
        type = "mps"

    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    assert place(model, device.Machine(Apple("cpu"), "fp32")).weight.is_contiguous()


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
        threading.Thread(target=served.serve_forever, args=(0.02,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.fixture
def run_all(server, monkeypatch):
    """The set-up script, with a local index and a pip that only notes what it is asked."""
    spec = importlib.util.spec_from_file_location("run_all", ROOT / "run_all.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    monkeypatch.delenv("CNNVIT_TORCH", raising=False)
    script.BUILDS, script.asked, script.has = server.address, [], lambda *_: False
    script.subprocess = SimpleNamespace(call=script.asked.append, check_call=script.asked.append)
    script.sys = SimpleNamespace(platform="linux", stderr=io.StringIO(), executable="python")
    script.shutil = SimpleNamespace(which=lambda _: None)
    server.files |= {f"/{build}/torch/": b"" for build in ("cpu", "cu126", "cu130")}
    return script


@pytest.mark.parametrize(
    ("system", "programs", "asked", "build"),
    [
        ("linux", [], "", "cpu"),
        ("linux", ["nvidia-smi"], "", None),
        ("linux", ["sbatch"], "", None),
        ("linux", [], "default", None),
        ("linux", ["nvidia-smi"], "cu126", "cu126"),
        ("darwin", [], "", None),
        ("win32", [], "", None),
        ("win32", ["nvidia-smi"], "", "cu130"),
    ],
)
def test_set_up_picks_torchs_build(run_all, monkeypatch, system, programs, asked, build):
    monkeypatch.setenv("CNNVIT_TORCH", asked)
    run_all.sys.platform, run_all.shutil.which = system, programs.__contains__
    assert Path(run_all.set_up(testing=True)).is_relative_to(ROOT / ".venv")
    venv, *first, last = run_all.asked
    assert "venv" in venv and last[-2:] == ["--editable", f"{ROOT}[test]"]
    expected = [[f"{run_all.BUILDS}/{build}", "torch", "torchvision"]] if build else []
    assert [words[-3:] for words in first] == expected


@pytest.mark.parametrize("fault", ["absent", "silent", "pip fails"])
def test_set_up_soon_falls_back_on_the_default_build(run_all, server, fault):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        if fault == "silent":
            run_all.BUILDS = f"http://127.0.0.1:{silent.getsockname()[1]}"
            run_all.PATIENCE_SECONDS = 0.2
        elif fault == "absent":
            server.files.clear()
        else:
            run_all.subprocess.call = lambda _: 1
        started = time.monotonic()
        run_all.install("python", "here")
    assert time.monotonic() - started < 10 and "default build" in run_all.sys.stderr.getvalue()
    assert [words[-2:] for words in run_all.asked] == [["--editable", "here"]]


def test_set_up_keeps_a_torch_that_is_there(run_all, server):
    run_all.has = lambda _, *modules: modules in (("torch",), ("cnnvit",))
    assert run_all.set_up(testing=True) == "python"
    assert len(run_all.asked) == 1 and not server.starts


def test_run_all_hands_over_its_words_and_the_exit_code(tmp_path):
    code, told = command(sys.executable, ROOT / "run_all.py", "no such study", cwd=tmp_path)
    assert code == 1 and "no such study" in told

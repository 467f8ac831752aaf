"""Stop during the import of a package leaves the process usable."""

import importlib
import signal
import site
import sys
import time

import pytest
from helpers import command

from cnnvit.interrupts import whole_imports

SLOW = "import signal, time\nsignal.raise_signal(signal.SIGINT)\ntime.sleep(0.3)\n"
STOPPED_IN_TORCH = """
import signal, sys
import cnnvit

sent = []
def stop(event, arguments):
    if event == "import" and arguments[0] == "torch.nn" and not sent:
        sent.append(True)
        signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(stop)
try:
    cnnvit.build_model("cnn", 3)
except KeyboardInterrupt:
    print("stopped")
print(cnnvit.build_model("cnn", 3).head.out_features)
"""


@pytest.mark.parametrize(("installed", "seconds_after"), [(True, 0), (True, 5), (False, 0)])
def test_only_an_installed_package_is_waited_for(tmp_path, monkeypatch, installed, seconds_after):
    (tmp_path / "slow_package.py").write_text(SLOW)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)] if installed else [])
    before, started = signal.signal(signal.SIGINT, signal.default_int_handler), time.monotonic()
    with pytest.raises(KeyboardInterrupt), whole_imports():
        importlib.import_module("slow_package")
        for _ in range(100 * seconds_after):
            time.sleep(0.01)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert bool(sys.modules.pop("slow_package", None)) == installed
    assert time.monotonic() - started < 4


def test_stop_during_the_import_of_torch_breaks_nothing():
    assert command(sys.executable, "-c", STOPPED_IN_TORCH) == (0, "stopped\n3\n")

"""A user's model and the files that it imports, in a process that lives through edits."""

import os
import sys

import pytest

from cnnvit.errors import Refusal
from cnnvit.models.own import import_own

AT_ONCE = "from pieces.sizes import WIDTH\ndef width(): return WIDTH"
WHEN_CALLED = "def width():\n    from pieces.sizes import WIDTH\n    return WIDTH"


@pytest.fixture(autouse=True)
def with_bytecode(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)


def write(file, text):
    """Every version has the same time, as quick edits do."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    os.utime(file, (0, 0))
    return str(file)


@pytest.mark.parametrize("nets", [AT_ONCE, WHEN_CALLED])
def test_an_edit_of_an_imported_file_is_seen(tmp_path, nets):
    origin = write(tmp_path / "nets.py", nets)
    for width in (1, 2, 3):
        write(tmp_path / "pieces/sizes.py", f"WIDTH = {width}")
        assert import_own(origin).width() == width


@pytest.mark.parametrize("origin", ["my_nets.py", "my_nets"])
def test_an_edit_of_the_models_file_is_seen(tmp_path, monkeypatch, origin):
    monkeypatch.chdir(tmp_path)
    for width in (1, 2):
        write(tmp_path / "my_nets.py", f"WIDTH = {width}")
        assert width == import_own(origin).WIDTH
    write(tmp_path / "my_nets.py", "WIDTH = (")
    with pytest.raises(Refusal, match="SyntaxError"):
        import_own(origin)


def test_an_unchanged_import_runs_once(tmp_path):
    write(tmp_path / "pieces/sizes.py", "WIDTH = object()")
    origin = write(tmp_path / "nets.py", AT_ONCE)
    assert import_own(origin).width() is import_own(origin).width()


def test_another_models_folder_is_not_searched(tmp_path):
    write(tmp_path / "a/pieces/sizes.py", "WIDTH = 1")
    assert import_own(write(tmp_path / "a/nets.py", AT_ONCE)).width() == 1
    entries = len(sys.path)
    with pytest.raises(Refusal, match="needs pieces"):
        import_own(write(tmp_path / "b/nets.py", AT_ONCE))
    assert len(sys.path) == entries


def test_a_file_beside_the_model_hides_nothing_in_the_standard_library(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    write(tmp_path / "colorsys.py", "")
    nets = import_own(write(tmp_path / "nets.py", "import colorsys"))
    assert nets.colorsys.rgb_to_hsv(0, 0, 0) == (0, 0, 0)

"""cnnvit as a wheel installs it, away from this checkout."""

import os
import sys
import zipfile

from helpers import CNNVIT, ROOT, TINY, command

from cnnvit.cli import main
from cnnvit.study.load import load_study

PYTHON = [sys.executable, "-P"]


def test_a_wheel_makes_a_project_whose_notebooks_work(tmp_path):
    code, told = command(
        *PYTHON, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT
    )
    assert code == 0, told
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site é")
    for source in [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("params/*")]:
        packed = site / "cnnvit/shipped" / source.relative_to(ROOT)
        assert packed.read_bytes() == source.read_bytes()

    (project := tmp_path / "mon étude").mkdir()
    there = {"cwd": project, "env": {**os.environ, "PYTHONPATH": str(site)}}
    asked = "from cnnvit import places; print(places.SHIPPED)"
    assert command(*PYTHON, "-c", asked, **there)[1].startswith(str(site))
    assert command(*CNNVIT, "init", ".", **there)[0] == 0
    for name in ("paper", "frontier", "robust"):
        assert "6 published" in command(*CNNVIT, "status", name, **there)[1]
    for name, runs in (("budgets", 18), ("lightweight-small", 12), ("trashnet", 3)):
        assert f"{runs} published" in command(*CNNVIT, "status", name, **there)[1]
    asked = "import cnnvit; print(sorted(set(cnnvit.load_results('paper')['seed'])))"
    assert command(*PYTHON, "-c", asked, **there)[1].strip() == "[11, 29, 47]"
    given = ["-p", "study", TINY, "-p", "arch", "vit", "-p", "runs", "my runs"]
    papermill = [*PYTHON, "-m", "papermill", "notebooks/train.ipynb", "out.ipynb"]
    code, told = command(*papermill, *given, **there)
    assert code == 0 and "epoch 3/3, step 63/63, 0:00:00 left" in told, told
    assert len(list(project.glob("my runs/*/complete.json"))) == 1
    assert (project / "out.ipynb").stat().st_size < 100_000


def test_init_replaces_nothing_and_its_study_loads_with_every_hint(tmp_path, capsys):
    assert main(["init", str(tmp_path)]) == 0
    path = tmp_path / "params/my-study.yaml"
    assert load_study(path).recipe == load_study("demo").recipe
    head, hints = path.read_text().split("\n\n", 1)
    path.write_text(edited := head + f"\n{hints}".replace("\n# ", "\n"))
    (tmp_path / "notebooks/train.ipynb").unlink()
    assert main(["init", str(tmp_path)]) == 0 and "Kept" in capsys.readouterr().out
    assert path.read_text() == edited and (tmp_path / "notebooks/train.ipynb").exists()
    assert list(load_study(path).models) == ["cnn", "resnet", "mine"]


def test_help_imports_nothing_heavy():
    code, told = command(sys.executable, "-X", "importtime", *CNNVIT[1:], "--help")
    imported = {line.split()[-1] for line in told.splitlines() if line.startswith("import time")}
    assert code == 0 and "typer" in imported
    assert not imported & {"numpy", "pandas", "pydantic", "torch"}

"""A study is reported and exported on the data that was asked for, and on no other."""

import json
import shutil

import nbformat
import numpy as np
import pytest
from helpers import TINY, TINY_CNN, reseal, variant, write_study
from nbformat.v4 import new_code_cell, new_notebook
from PIL import Image
from safetensors.torch import save_file

import cnnvit
from cnnvit import places
from cnnvit.cli import main
from cnnvit.errors import Refusal
from cnnvit.pipeline.plan import resolve
from cnnvit.records.files import write_sealed
from cnnvit.records.formats import DataBinding
from cnnvit.records.resolved import open_study, save_resolved, sources_of
from cnnvit.records.store import Store
from cnnvit.study.datasets import BUILT_IN
from cnnvit.study.load import load_study, with_flags

KEYS = f"""extends: '{TINY}'
seeds: [1]
models: {{vit: null}}
evaluation: {{sweep: [], corruptions: false, adaptation_images: 0, exports: []}}
"""


def paint(folder, *colours):
    rng = np.random.default_rng(len(colours[0]))
    for colour in colours:
        (folder / colour).mkdir(parents=True)
        for n in range(30):
            pixels = np.asarray(Image.new("RGB", (8, 8), colour)) // 2
            noise = rng.integers(0, 128, (8, 8, 3), np.uint8)
            Image.fromarray(pixels + noise).save(folder / colour / f"{n}.png")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Two folders of one name, and a study of the first that is trained as by bare papermill."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.delenv("CNNVIT_RUNS")
    paint(folder / "north/photos", "red", "blue")
    paint(folder / "south/photos", "green", "yellow")
    write_study(folder, f"{KEYS}data: north/photos")
    cnnvit.plan_run("mine.yaml", "cnn", 1).train()
    return folder


def exported_classes(folder, *flags):
    assert main(["export", "mine.yaml", "--arch", "cnn", "--out", str(folder), *flags]) == 0
    return json.loads((folder / "model.json").read_text())["classes"]


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_two_folders_of_one_name_share_nothing(project, capsys):
    write_study(project, f"{KEYS}data: south/photos")
    assert main(["status", "mine.yaml"]) == 0
    assert f"no runs on {project / 'south/photos'} yet" in capsys.readouterr().out
    for words in (["report"], ["export", "--out", "model"]):
        assert main([*words, "mine.yaml"]) == 1
        assert f"no runs on {project / 'south/photos'}" in capsys.readouterr().err

    # Nor do two study files of one name.
    other = write_study(project / "south", f"{KEYS}data: photos")
    with pytest.raises(Refusal, match="no runs on"):
        open_study(other, None)


def test_the_model_of_each_data_set_can_be_exported(project, capsys):
    cnnvit.plan_run("mine.yaml", "cnn", 1, data="south/photos").train()
    assert exported_classes(project / "last") == ["green", "yellow"]
    assert exported_classes(project / "first", "--data", "north/photos") == ["blue", "red"]
    assert f"trained on {project / 'north/photos'}" in capsys.readouterr().out


def test_trials_plans_and_unfinished_runs_leave_a_study_as_it_was(project, capsys):
    before, store = files_of(project / "runs"), Store(project / "runs")
    cnnvit.plan_run("mine.yaml", "cnn", 1, data="south/photos")
    south = resolve(load_study("mine.yaml"), [str(project / "south/photos")], store)
    assert main(["status", "mine.yaml", "--data", "south/photos"]) == 0
    assert files_of(project / "runs") == before

    cnnvit.plan_run("mine.yaml", "cnn", 1, data="south/photos", epochs=1).train()
    save_resolved(south, store)  # as a `cnnvit run` that is stopped
    assert sources_of(open_study("mine.yaml", None)[0]) == str(project / "north/photos")
    capsys.readouterr()
    assert main(["status", "mine.yaml"]) == 0
    assert "1 missing" in capsys.readouterr().out
    assert exported_classes(project / "model") == ["blue", "red"]
    assert f"For {project / 'south/photos'}, add --data" in capsys.readouterr().out


def test_a_trial_on_other_data_leaves_paper_reportable(tmp_path):
    study = load_study("paper").on([BUILT_IN["digits"]])
    save_resolved(study, Store(tmp_path), by_command=False)
    assert sources_of(open_study("paper", tmp_path)[0]) == "cifar100"


def test_runs_are_found_after_installing_elsewhere(tmp_path, monkeypatch):
    def installed_in(name):
        monkeypatch.setattr(places, "SHIPPED", tmp_path / name)
        (folder := places.SHIPPED / "params").mkdir(parents=True)
        return load_study(write_study(folder, f"{KEYS}data: ../photos"))

    save_resolved(installed_in("old").on([BUILT_IN["digits"]]), Store(tmp_path / "runs"))
    assert sources_of(open_study(installed_in("new"), tmp_path / "runs")[0]) == "digits"


def test_a_moved_project_exports_without_its_images(project, tmp_path, monkeypatch):
    monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / "empty"))
    monkeypatch.chdir(moved := project.rename(tmp_path / "moved"))
    shutil.rmtree(moved / "north")
    assert exported_classes(moved / "model") == ["blue", "red"]


def test_a_trained_model_is_exported_while_others_are_missing(project, capsys):
    write_study(project, f"{KEYS}data: north/photos".replace("models: {vit: null}\n", ""))
    assert exported_classes(project / "model") == ["blue", "red"]
    assert "mine has not ended" in capsys.readouterr().out


def test_any_spelling_of_a_path_finds_its_runs(project, capsys):
    (project / "link").symlink_to(project / "north")
    for path in ("south/../north/photos/", "link/photos"):
        assert main(["status", "mine.yaml", "--data", path]) == 0
        assert "1 done" in capsys.readouterr().out


def test_a_renamed_class_is_noticed_and_keeps_its_runs(project, capsys):
    (project / "north/photos/red").rename(project / "north/photos/scarlet")
    assert exported_classes(project / "before") == ["blue", "scarlet"]
    assert "have changed since mine ran on them" in capsys.readouterr().out
    run = cnnvit.plan_run("mine.yaml", "cnn", 1)
    assert run.record.is_complete
    run.train()
    assert exported_classes(project / "after") == ["blue", "scarlet"]
    assert "have changed" not in capsys.readouterr().out


def test_an_export_follows_swapped_folders_and_outlasts_other_changes(project):
    photos = project / "north/photos"
    (photos / "red/0.png").unlink()
    (photos / "red/1.png").rename(photos / "blue/was-red.png")
    assert exported_classes(project / "edited") == ["blue", "red"]
    for old, new in (("red", "spare"), ("blue", "red"), ("spare", "blue")):
        (photos / old).rename(photos / new)
    assert exported_classes(project / "swapped") == ["red", "blue"]


@pytest.mark.parametrize("name", ["paper", "demo", "tuned", "budgets", "lightweight", "photos"])
def test_a_notebook_is_given_the_very_study_that_the_command_resolved(name, tmp_path):
    flagged = with_flags(load_study(name), {"selection": {"max_file_mib": 9}})
    study, store = flagged.on([BUILT_IN["digits"]]), Store(tmp_path)
    handed = load_study(save_resolved(study, store))
    assert handed == study and handed.selection.has_weights == study.selection.has_weights
    assert store.possible_jobs(handed) == store.possible_jobs(study)


def test_the_first_releases_runs_are_found_under_the_mean_that_they_were_fed(tmp_path):
    save_file(cnnvit.build_model("cnn", 3, **TINY_CNN).state_dict(), tmp_path / "w.safetensors")
    study, store = variant(tmp_path, "models: {cnn: {weights: w.safetensors}}"), Store(tmp_path)
    file = store.study_folder(study) / "datasets.json"
    write_sealed(file, DataBinding(declared=("digits",), datasets=(BUILT_IN["digits"],)))
    assert not store.jobs(open_study(study, tmp_path)[0])[0].spec.self_normalised
    reseal(file, DataBinding, self_normalising=True)
    assert store.jobs(open_study(study, tmp_path)[0])[0].spec.self_normalised


def test_no_notebook_can_put_an_image_into_a_published_report(project):
    about = {"kernelspec": {"name": "python3", "language": "python", "display_name": "Python"}}
    cells = [
        new_code_cell("study = runs = out = None", metadata={"tags": ["parameters"]}),
        new_code_cell("import cnnvit; report = cnnvit.load_report(study, runs)"),
        new_code_cell("report.say(f'My own cell has {len(report.images())} images.')"),
    ]
    nbformat.write(new_notebook(cells=cells, metadata=about), project / "own.ipynb")
    write_study(project, f"{KEYS}data: north/photos\nnotebooks: own.ipynb")
    assert main(["report", "mine.yaml"]) == 0
    page = (project / "reports/local/mine/report.html").read_text("utf-8")
    assert "My own cell has 12 images." in page and str(project / "north/photos") in page
    assert main(["report", "mine.yaml", "--publish"]) == 1
    assert not (project / "reports/mine/report.html").exists()

"""`load_report` and `compare`, as someone in a notebook calls them."""

import doctest
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, command, run_cells, variant
from test_report import recast, weighted

import cnnvit
from cnnvit import Refusal
from cnnvit.analysis.collect import collect
from cnnvit.analysis.findings import Findings
from cnnvit.pipeline.publish import write_report
from cnnvit.report.blocks import Section, Table
from cnnvit.report.report import Report
from cnnvit.study.schema import Weights


@pytest.fixture(scope="module")
def paper():
    return cnnvit.load_report("paper")


@pytest.fixture(scope="module")
def evidence(study, trained):
    return collect(study, trained)[0]


@pytest.mark.parametrize("name", ["figure", "section", "on", "select", "by_class"])
def test_each_method_has_an_example_that_runs(name):
    (found,) = doctest.DocTestFinder().find(getattr(Report, name), globs={"cnnvit": cnnvit})
    failed, tried = doctest.DocTestRunner().run(found)
    assert tried and not failed


def test_a_figure_shows_itself_without_pyplot_or_torch():
    script = """
import sys, cnnvit
from IPython.core.formatters import DisplayFormatter
report = cnnvit.load_report("paper")
shown = [DisplayFormatter().format(each)[0] for each in (report.figure("accuracy"), report)]
print(*map(sorted, shown), {"torch", "matplotlib.pyplot"} & set(sys.modules))
"""
    told = "['image/png', 'text/plain'] ['text/html', 'text/plain'] set()\n"
    assert command(sys.executable, "-c", script) == (0, told)


def test_tables_are_numbers_and_what_a_reader_changes_stays_theirs(paper):
    table = paper.tables["accuracy"]
    pd.testing.assert_frame_equal(table, pd.read_csv(ROOT / "reports/paper/tables/accuracy.csv"))
    table.iloc[0, 1] = 0
    assert paper.tables["accuracy"].iloc[0, 1] == pytest.approx(60.96, abs=0.01)
    paper.figure("accuracy").axes[0].set_title("Mine")
    assert paper.figure("accuracy").axes[0].get_title() == "Clean top-1 (%)"


@pytest.mark.parametrize(
    ("ask", "told"),
    [
        (
            lambda r: r.tables["acuracy"],
            "^This report has no table 'acuracy'. Did you .*provenance",
        ),
        (lambda r: r.figure("margin"), "no figure 'margin'.*It has: answer, learning-curves"),
        (lambda r: r.figure(nme="score"), "missing|no argument"),
        (lambda r: r.section("x"), "no section 'x'. It has: answer"),
        (lambda r: r.on("mnist"), "It has: cifar100"),
        (lambda r: r.by_class("fog"), "no condition 'fog'.*fog:3"),
        (
            lambda r: r.select(weights={"nois": 1}),
            "weights.nois: unknown key. Did you mean 'noise'",
        ),
        (lambda r: r.select(max_param=None), "Did you mean 'max_params'"),
        (lambda r: r.select(weights={"noise": 6}), "less than or equal to 1"),
        (lambda r: r.select(split="validation", weights={"corruption": 1}), "`cnnvit run` it"),
    ],
)
def test_a_wrong_request_says_what_to_type(paper, ask, told):
    with pytest.raises(Refusal, match=told):
        ask(paper)
    assert "trials" not in paper.tables


@pytest.mark.parametrize(
    "keys",
    [
        {"weights": {"noise": 0.6, "latency": None}},
        {"max_params": 9},
        {"runtime": "onnx", "split": "test"},
    ],
)
def test_select_gives_what_a_study_file_with_those_keys_would(study, trained, tmp_path, keys):
    selected = cnnvit.load_report(study, trained.folder).select(**keys)
    written = variant(tmp_path, f"selection: {str(keys).replace('None', 'null')}")
    assert selected.study.selection == written.selection
    assert str(selected.answer) == str(cnnvit.load_report(written, trained.folder).answer)


def test_select_moves_the_choice_and_leaves_the_report_alone(paper):
    noisy = paper.select(weights={"noise": 0.6, "latency": 0})
    assert (noisy.choice, noisy.tables["score"]["Model"][0], paper.choice) == ("vit", "ViT", "cnn")
    assert "Choose ViT." in noisy._repr_html_() and "learning-curves" in noisy._repr_html_()
    assert noisy.study.selection.split == "test"
    assert noisy.select(max_params=9).choice is None


def test_a_new_weight_on_corruptions_excludes_the_files_that_were_not_scored_there(paper):
    robust = paper.select(weights={"corruption": 1, "clean": 0})
    assert robust.tables["verdicts"]["Choice"].tolist() == ["ViT", "none", "none", "CNN", "CNN"]
    assert "has not been scored under corruptions" in str(robust.select(runtime="int8").answer)


def test_several_data_sets_share_tables_and_name_the_one_that_is_meant(evidence, tmp_path):
    one, two = (
        recast(evidence, dict(zip("AB", archs, strict=True)), weights=Weights(params=1))
        for archs in (("cnn", "vit"), ("vit", "cnn"))
    )
    two = replace(two, dataset=two.dataset.model_copy(update={"name": "my photos"}))
    report = Report([Findings(one), Findings(two)], tmp_path)
    for ask in (lambda: report.choice, lambda: report.figure("accuracy"), report.by_class):
        with pytest.raises(Refusal, match=r"or report.on\('my photos'\)"):
            ask()
    assert {report.on(name).choice for name in report.datasets} == {"A", "B"}
    assert str(report.answer).startswith("The choice depends on the data: on digits it is")
    assert report.tables["budgets"]["Data"].tolist() == ["digits"] * 2 + ["my photos"] * 2
    report.section("budgets")
    saved = sorted(file.name for file in tmp_path.glob("tables/*.csv"))
    assert saved == ["budgets-digits.csv", "budgets-my-photos.csv"]
    small = cnnvit.load_report("lightweight-small")  # one model, which is in a tie on one of them
    assert small.choice == "efficientnet-b0" and "depends on the data" not in str(small.answer)


def test_the_explorer_draws_the_class_and_corruption_that_are_picked(evidence, monkeypatch):
    import matplotlib.pyplot as plt

    drawn = []
    monkeypatch.setattr(plt, "show", lambda: drawn.append(plt.gca()) or plt.close())
    names, _ = run_cells("explore", Report([Findings(weighted(evidence))]), monkeypatch)
    snow = evidence.scores("cnn", condition="snow:5")
    threes = snow[:, evidence.labels["test", "snow:5"] == 3]
    for picker, value, scores in (("family", "snow", snow), ("place", 3, threes)):
        names["pickers"][picker].value = value
        assert drawn[-1].lines[0].get_xydata()[-1] == pytest.approx([5, 100 * scores.mean()])


@pytest.mark.parametrize("name", ["aggregate", "robustness", "select", "explore"])
def test_the_notebooks_own_cells_take_odd_studies(evidence, name, monkeypatch):
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)
    hopeless = replace(recast(evidence, {"A": "cnn"}, seeds=1, max_params=9), timings=[])
    for report in (Report([Findings(hopeless)]), cnnvit.load_report("lightweight-small")):
        assert run_cells(name, report, monkeypatch)[0]["report"] is report


def test_a_table_without_rows_is_shown_and_saved(tmp_path):
    table = Table("confusions", "", pd.DataFrame(columns=["Class", "Share (%)"]))
    Section([table]).save(tmp_path)
    assert "Share (%)" in table._repr_html_()
    assert r"Share (\%)" in (tmp_path / "tables/confusions.tex").read_text()


def test_a_published_report_keeps_no_pdf_or_notebook(study, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "reports" / study.name / "figures").mkdir(parents=True)
    for stale in (folder / "accuracy.pdf", folder.parent / "aggregate.ipynb"):
        stale.touch()
    answer, page = write_report(study, store, None, publish=True)
    assert answer == str(cnnvit.load_report(study, store.folder).answer)
    assert (folder / "answer.png").is_file() and (page.parent / "tables/accuracy.tex").is_file()
    assert not [file for file in page.parent.rglob("*") if file.suffix in (".pdf", ".ipynb")]


def frames(evidence, arch):
    columns = ["prediction", "confidence", "nll", "brier"]
    runs = [run.scores["base", "test", "clean"] for run in evidence.records[arch]]
    labels = evidence.labels["test", "clean"]
    return [pd.DataFrame({"label": labels, **{c: run[c] for c in columns}}) for run in runs]


def test_compare_gives_the_reports_differences(paper):
    evidence = paper.findings[0].evidence
    ours = cnnvit.compare({evidence.label(arch): frames(evidence, arch) for arch in evidence.archs})
    theirs = paper.tables["differences"].replace("Clean top-1 (points)", "Top-1 (points)")
    assert list(ours) == list(theirs)
    assert ours["Measure"].tolist() == ["Top-1 (points)", "ECE", "NLL", "Brier score"]
    same = ["Leader", "Rival", "Gap", "Low", "High"]
    ours, theirs = (table.set_index("Measure")[same] for table in (ours, theirs))
    pd.testing.assert_frame_equal(ours, theirs.loc[ours.index])


def test_compare_takes_names_lone_frames_and_correct_alone(evidence):
    (cnn, _), vit = frames(evidence, "cnn"), frames(evidence, "vit")
    plain = cnnvit.compare({"a": [cnn[["label", "prediction"]]], "b": vit})
    named = [f[["label", "prediction"]].map("class {}".format).astype("category") for f in vit]
    marked = pd.DataFrame({"label": named[0]["label"], "correct": cnn.eval("label == prediction")})
    pd.testing.assert_frame_equal(cnnvit.compare({"a": marked, "b": named}), plain)
    assert "ECE" not in plain["Measure"].tolist()


def test_compare_adds_balanced_accuracy_for_uneven_classes():
    labels = np.arange(200) < 20
    timid = pd.DataFrame({"label": labels, "prediction": False})
    finder = timid.assign(prediction=np.arange(200) < 50)
    table = cnnvit.compare({"timid": timid, "finder": finder})
    assert table["Leader"].tolist() == ["timid", "finder"]
    assert table["Gap"].tolist() == pytest.approx([5, 50 * 150 / 180])


def marked(frame, images):
    frame = frame.copy()
    frame.attrs["images"] = images
    return frame


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda f: f.head(3), "numbers of rows differ"),
        (lambda f: f.iloc[[1, 0, 2, 3]], "indexes differ"),
        (lambda f: f.assign(path=list("bacd")), "paths differ"),
        (lambda f: f.assign(label=[1, 1, 0, 0]), "labels differ"),
        (lambda f: marked(f, "validation"), r"attrs\['images'\] differ"),
        (lambda f: f.drop(columns="prediction"), "frame 1 of 'b' needs a column 'prediction'"),
        (lambda f: f.assign(prediction="cat"), "both as names or both as numbers"),
        (lambda f: f.assign(prediction=[0, None, 1, 1]), "lacks some values"),
        (lambda f: f.assign(confidence=90), "impossible values of 'confidence'"),
        (lambda f: [], "each with a frame"),
        (lambda f: f.to_numpy(), "For example"),
    ],
)
def test_compare_refuses_other_images_and_bad_frames(change, told):
    columns = {"label": [0, 0, 1, 1], "prediction": 0, "confidence": 0.9, "path": list("abcd")}
    frame = marked(pd.DataFrame(columns), "test")
    with pytest.raises(Refusal, match=told):
        cnnvit.compare({"a": frame, "b": change(frame)})


def test_a_figure_keeps_its_pixels_under_a_users_tight_savefig():
    import matplotlib as mpl

    report = cnnvit.load_report("paper")
    plain = report.figure("accuracy").png()
    with mpl.rc_context({"savefig.bbox": "tight"}):
        assert report.figure("accuracy").png() == plain

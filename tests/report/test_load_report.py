"""`load_report` and `compare`, as someone in a notebook calls them."""

import doctest
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, command, variant
from report_inputs import recast, run_notebook, with_dataset

import cnnvit
from cnnvit import Refusal
from cnnvit.analysis.collect import collect
from cnnvit.report.report import Report
from cnnvit.report.style import png
from cnnvit.study.schema import Weights


@pytest.fixture(scope="module")
def paper():
    return cnnvit.load_report("paper")


@pytest.fixture(scope="module")
def real(study, trained):
    return collect(study, trained)[0]


@pytest.mark.parametrize("name", ["figure", "interval", "predictions", "on", "select", "by_class"])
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
        (lambda r: r.figure("margin"), "no figure 'margin'.*It has: answer, accuracy"),
        (lambda r: r.figure(nme="score"), "missing|no argument"),
        (lambda r: r.interval("clen", "cnn"), "no measure 'clen'. Did you mean 'clean'"),
        (lambda r: r.predictions("fog:3", "int8"), "no variant 'int8'. It has: base"),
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
    assert "Choose ViT." in noisy._repr_html_()
    assert noisy.study.selection.split == "test"
    assert noisy.select(max_params=9).choice is None


def test_a_new_weight_on_corruptions_excludes_the_files_that_were_not_scored_there(paper):
    robust = paper.select(weights={"corruption": 1, "clean": 0})
    assert robust.tables["verdicts"]["Choice"].tolist() == ["ViT", "none", "none", "CNN", "CNN"]
    assert "has not been scored under corruptions" in str(robust.select(runtime="int8").answer)


def test_several_data_sets_share_tables_and_name_the_one_that_is_meant(real, tmp_path):
    one, two = (
        recast(real, dict(zip("AB", archs, strict=True)), weights=Weights(params=1))
        for archs in (("cnn", "vit"), ("vit", "cnn"))
    )
    two = with_dataset(two, name="my photos")
    report = Report([one, two], tmp_path)
    for ask in (lambda: report.choice, lambda: report.figure("accuracy"), report.by_class):
        with pytest.raises(Refusal, match=r"or report.on\('my photos'\)"):
            ask()
    assert {report.on(name).choice for name in report.datasets} == {"A", "B"}
    assert "The choice depends on the data: on digits it is" in str(report.answer)
    assert report.tables["budgets"]["Data"].tolist() == ["digits"] * 2 + ["my photos"] * 2
    for name in report.datasets:
        run_notebook("aggregate", report, dataset=name)
    saved = sorted(file.name for file in tmp_path.glob("tables/budgets*.csv"))
    assert saved == ["budgets-digits.csv", "budgets-my-photos.csv"]
    small = cnnvit.load_report("lightweight-small")  # one model, which is in a tie on one of them
    assert small.choice == "efficientnet-b0" and "depends on the data" not in str(small.answer)


def frames(real, arch):
    columns = ["prediction", "confidence", "nll", "brier"]
    runs = [run.scores["base", "test", "clean"] for run in real.records[arch]]
    labels = real.labels["test", "clean"]
    return [pd.DataFrame({"label": labels, **{c: run[c] for c in columns}}) for run in runs]


def test_compare_gives_the_reports_differences(paper):
    real = paper.by_dataset[0]
    ours = cnnvit.compare({real.label(arch): frames(real, arch) for arch in real.archs})
    theirs = paper.tables["differences"].replace("Clean top-1 (points)", "Top-1 (points)")
    assert list(ours) == list(theirs)
    assert ours["Measure"].tolist() == ["Top-1 (points)", "ECE", "NLL", "Brier score"]
    same = ["Leader", "Rival", "Gap", "Low", "High"]
    ours, theirs = (table.set_index("Measure")[same] for table in (ours, theirs))
    pd.testing.assert_frame_equal(ours, theirs.loc[ours.index])


def test_compare_takes_names_lone_frames_and_correct_alone(real):
    (cnn, _), vit = frames(real, "cnn"), frames(real, "vit")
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
    plain = png(report.figure("accuracy"))
    with mpl.rc_context({"savefig.bbox": "tight"}):
        assert png(report.figure("accuracy")) == plain


@pytest.mark.parametrize(
    "stack",
    [
        lambda seeds: pd.concat(seeds),
        lambda seeds: pd.concat(seeds, keys=[11, 29]),
        lambda seeds: pd.concat(
            [own.assign(seed=n) for n, own in enumerate(seeds)], ignore_index=True
        ),
        lambda seeds: pd.concat([own.assign(path=own.index) for own in seeds], ignore_index=True),
    ],
)
def test_compare_refuses_seeds_that_are_stacked_in_one_frame(real, stack):
    with pytest.raises(Refusal, match="one frame for each seed"):
        cnnvit.compare({arch: stack(frames(real, arch)) for arch in real.archs})
    apart = {arch: [own.assign(seed=1) for own in frames(real, arch)] for arch in real.archs}
    assert len(cnnvit.compare(apart)) == 4


def test_a_report_is_read_again_once_a_record_changes(study, store):
    first, second = (cnnvit.load_report(study, store.folder) for _ in range(2))
    assert first.by_dataset[0] is second.by_dataset[0]
    file = next(store.folder.glob("*/eval/clean-*.parquet"))
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(Refusal, match="checksum"):
        cnnvit.load_report(study, store.folder)


def test_a_figure_is_the_readers_to_go_on_with(paper, monkeypatch):
    figure = paper.figure("noise-sweep")
    (ax,) = figure.axes
    assert [text.get_text() for text in ax.legend().get_texts()] == ["CNN", "ViT"]
    assert ax.set_xlabel(r"$\sigma$").get_parse_math()
    shown = []
    monkeypatch.setattr("IPython.core.getipython.get_ipython", lambda: True)
    monkeypatch.setattr("IPython.display.display", shown.append)
    figure.show()
    assert shown == [figure]

"""The report notebooks' tables and figures, held against the records that they are made of."""

import csv
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import reseal
from markdown_it import MarkdownIt
from matplotlib.text import Text
from report_inputs import recast, run_notebook, said, weighted, with_data, with_dataset, with_study
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import cnnvit
from cnnvit.analysis.collect import collect
from cnnvit.records.formats import Completion
from cnnvit.report import style
from cnnvit.report.display import Paragraph, Table
from cnnvit.report.notebooks import shipped_notebooks
from cnnvit.report.report import Report
from cnnvit.study.schema import Candidate

AWKWARD = ["<b>", "50%_a&b", "$x$", "=1+1", r"$\frac$", "[1]", "*a|b*", "_é", "#{~^}", "NA"]
COMPARING = ("aggregate", "robustness", "select")


@pytest.fixture(scope="module")
def real(study, trained):
    return weighted(collect(study, trained)[0])


@pytest.fixture(scope="module")
def report(real):
    return Report([real])


def drawn(figure, panel):
    return [line.get_xydata() for line in figure.axes[panel].lines]


def own(runs):
    """As if the images were someone's own, and not on this machine."""
    return with_dataset(runs, name="own", digest="0")


@pytest.mark.parametrize(
    ("name", "between"),
    [
        ("paper", ["reproduction"]),
        ("budgets", ["tiers"]),
        ("tuned", ["reproduction", "search"]),
        ("transfer-small", ["pretraining"]),
    ],
)
def test_a_study_gets_the_notebooks_that_its_readers_need(name, between):
    expected = ["aggregate", *between, "robustness", "select"]
    assert shipped_notebooks(cnnvit.load_study(name), []) == expected


def test_the_accuracy_figure_shows_each_seed(real, report):
    figure = report.figure("accuracy")
    for panel, condition in enumerate(("clean", "noise")):
        for arch, points in zip(real.archs, drawn(figure, panel), strict=True):
            expected = 100 * real.scores(arch, condition=condition).mean(axis=1)
            np.testing.assert_allclose(points[:, 0], expected)


def test_curves_show_the_stored_figures(real, report):
    names = "learning-curves", "risk-coverage", "classes", "noise-sweep", "reliability", "runtime"
    learning, risk, classes, sweep, reliability, runtime = map(report.figure, names)
    for record, points in zip(real.all_records, drawn(learning, 1), strict=True):
        np.testing.assert_allclose(points, record.history[["epoch", "val_loss"]])
    for place, arch in enumerate(real.archs):
        sure, right = real.scores(arch, "confidence"), real.scores(arch)
        assert drawn(risk, 0)[place][-1] == pytest.approx([100, 100 - 100 * right.mean()])
        listed = report.tables["classes"][f"{real.label(arch)}, clean"]
        np.testing.assert_allclose(drawn(classes, 0)[place][:, 1], sorted(listed, reverse=True))
        at_last = 100 * real.scores(arch, condition="sigma:0.2").mean()
        assert drawn(sweep, 0)[place][-1] == pytest.approx([0.2, at_last])
        for x, y in drawn(reliability, 0)[place]:
            in_bin = (sure * 15).astype(int).clip(0, 14) == int(x * 15)
            assert y == pytest.approx(right[in_bin].mean())
        medians = [np.median(timing.samples_ms) for timing in real.timed[arch]]
        np.testing.assert_allclose(drawn(runtime, 0)[place][:, 0], medians)


def test_the_heat_map_has_each_family_and_severity_in_its_place(real, report):
    (ax,) = report.figure("corruptions").axes
    row = [label.get_text() for label in ax.get_yticklabels()].index("fog")
    cnn, vit = (real.scores(arch, condition="fog:4").mean() for arch in real.archs)
    sign = {"CNN minus ViT": 100, "ViT minus CNN": -100}[ax.get_title()]
    assert ax.collections[0].get_array()[row, 3] == pytest.approx(sign * (cnn - vit))


def test_bars_and_intervals_show_the_choice(real, report):
    (stacked,), (parts,) = (report.figure(name).axes for name in ("score", "answer"))
    scores = report.choices[0].parts.sum(axis=1).sort_values()
    ends = [bar.get_x() + bar.get_width() for bar in stacked.containers[-1]]
    assert ends == pytest.approx(scores.tolist())
    together, criteria = (bars.datavalues.sum() for bars in parts.containers)
    assert [together, criteria] == pytest.approx([ends[1] - ends[0]] * 2)
    (span,) = report.figure("differences").axes[0].collections[0].get_segments()
    better, worse = sorted(map(real.scores, real.archs), key=lambda own: -own.mean())
    clean = cnnvit.difference_interval(better, worse)
    assert span[:, 0] == pytest.approx([100 * clean.low, 100 * clean.high])
    bars = report.figure("collapse").axes[0].containers[0].datavalues
    answers = real.scores("cnn", "prediction", "noise").ravel()
    assert bars[0] == pytest.approx(100 * np.bincount(answers).max() / len(answers))
    point = report.criteria.loc["cnn", ["params", "clean"]].astype(float) * [1e-6, 100]
    assert drawn(report.figure("pareto"), 0)[1][0] == pytest.approx(point.tolist())
    gap = report.criteria["clean"][scores.index].diff(-1).iloc[0]
    assert drawn(report.figure("flips"), 0)[1][-1] == pytest.approx([1, gap])


def test_groups_pool_their_classes_images(real):
    report = Report([with_data(real, superclasses=("$g$", "<h>") * 5)])
    even = 100 * real.scores("cnn")[:, real.labels["test", "clean"] % 2 == 0].mean()
    row = report.tables["groups"]["Group"].tolist().index("$g$")
    assert report.tables["groups"].at[row, "CNN, clean"] == pytest.approx(even)
    assert drawn(report.figure("groups"), 0)[0][row, 0] == pytest.approx(even)


def test_confusions_recall_and_precision_are_scikit_learns(real):
    report, labels = Report([own(real)]), real.labels["test", "clean"]
    counts = confusion_matrix(np.tile(labels, 2), real.scores("vit", "prediction", "noise").ravel())
    shares = 100 * counts / counts.sum(axis=1, keepdims=True) * (1 - np.eye(10))
    pairs = report.tables["confusions"].query("Model == 'ViT' and Images == 'Noisy'")
    listed = shares[pairs["Class"].astype(int), pairs["Taken for"].astype(int)]
    for expected in (listed, np.sort(shares.ravel())[:-6:-1]):
        np.testing.assert_allclose(pairs["Share of the class (%)"], expected)

    answers = real.best_run(report.choice).scores["base", "test", "clean"]["prediction"]
    matrix = confusion_matrix(labels, answers)
    assert (report.tables["confusion"].iloc[:, 1:] == matrix).all(axis=None)
    shades = report.figure("confusion").axes[0].collections[0].get_array()
    np.testing.assert_allclose(shades**2, matrix / matrix.sum(axis=1, keepdims=True))
    precision, recall, *_ = precision_recall_fscore_support(labels, answers, zero_division=np.nan)
    table = report.tables["recall"].sort_values("Class")[["Precision (%)", "Recall (%)"]]
    np.testing.assert_allclose(table, 100 * np.c_[precision, recall])


def test_every_candidate_has_the_accuracy_that_was_measured_of_it(real):
    cost = {"params": 9, "macs": 9, "latency_ms": 2, "file_mib": 1}
    candidates = [
        Candidate(arch="a", label="Early", images=160, accuracy=0.9, fate="behind", **cost),
        Candidate(arch="b", label="Huge", fate="over a limit", reason="too large", **cost),
        Candidate(arch="cnn", label="CNN", images=900, accuracy=0.8, fate="finalist", **cost),
    ]
    report = Report([with_study(own(real), candidates=candidates)])
    assert shipped_notebooks(report.study, []) == ["photos"]
    table = report.tables["screen"][["Model", "Balanced top-1 (%)", "Images", "Fate"]].fillna(0)
    rows = [["CNN", 80, 900, "finalist"], ["Early", 90, 160, "behind"]]
    rows.append(["Huge", 0, 0, "over a limit: too large"])
    assert table.to_numpy().tolist() == rows
    assert report.figure("screen").axes[0].containers[0].datavalues.tolist() == [80, 90]
    assert "The limits ruled out Huge (too large)." in str(report.verdict)
    assert "accuracy" in report.tables


def test_held_out_corruptions_have_their_own_mean(real):
    asked = real.study.evaluation.model_copy(update={"held_out": ("fog", "snow")})
    table = Report([with_study(real, evaluation=asked)]).tables["held-out"].set_index("Family")
    expected = [
        real.scores("cnn", condition=f"{f}:{n}") for f in asked.held_out for n in range(1, 6)
    ]
    assert table.index.tolist() == ["fog", "snow", "mean"]
    assert table.loc["mean", "CNN"] == pytest.approx(100 * np.mean(expected))


@pytest.mark.parametrize("baseline", ["paper", "tuned"])
def test_held_out_corruptions_meet_each_baseline_that_was_scored_on_them(tmp_path, baseline):
    """`tuned` has no such scores, but its own baseline does."""
    held_out = {"held_out": ["glass_blur"]}
    report = cnnvit.load_report(
        cnnvit.load_study("paper", baseline=baseline, evaluation=held_out), tmp_path
    )
    results = cnnvit.load_results("reports/paper").query("metric == 'top1'")
    blurred = results[results["condition"].str.startswith("glass_blur")]
    cnn, vit = 100 * blurred.groupby("arch")["value"].mean()
    told = said("robustness", report)
    assert f"CNN gets {cnn:.1f}%. ViT leads it by {vit - cnn:.2f} points (95% interval" in told
    assert f"is ViT (paper), with {vit:.1f}%. Over that, ViT gains 0.00 points" in told
    assert f"CNN gains −{vit - cnn:.2f} points" in told


def test_the_gallery_starts_with_the_most_confident_mistake(real, report):
    best = max(real.archs, key=lambda arch: real.scores(arch).mean())
    row = np.argmax(real.scores(best, "confidence")[0] * ~real.scores(best)[0])
    first = report.figure("gallery-confident-1").axes[0]
    assert first.get_title() == str(real.labels["test", "clean"][row])
    assert first.images[0].get_array().shape == (8, 17, 3)


def test_the_curves_mark_the_kept_epoch_even_if_an_earlier_one_was_as_accurate(study, store):
    run = store.own(store.jobs(study)[0])
    reseal(run / "complete.json", Completion, best_epoch=1)
    assert run.history()["val_top1"].argmax() > 0
    figure = Report(collect(study, store)).figure("learning-curves")
    assert figure.axes[0].lines[0].get_markevery() == [True, False, False]


def test_the_explorer_draws_the_class_and_corruption_that_are_picked(real, report, monkeypatch):
    figures = []
    monkeypatch.setattr(Report, "show", lambda _, figure, *__: figures.append(figure))
    names, _ = run_notebook("explore", report)
    snow = real.scores("cnn", condition="snow:5")
    threes = snow[:, real.labels["test", "snow:5"] == 3]
    for picker, value, scores in (("family", "snow", snow), ("place", 3, threes)):
        names["pickers"][picker].value = value
        assert drawn(figures[-1], 0)[0][-1] == pytest.approx([5, 100 * scores.mean()])


@pytest.mark.parametrize("name", [*COMPARING, "reproduction", "photos", "gallery", "explore"])
def test_the_notebooks_take_a_study_with_one_untimed_run_that_is_excluded(real, name, monkeypatch):
    monkeypatch.setattr(style, "png", lambda _: b"\x89PNG\r\n\x1a\n")
    report = Report([replace(recast(real, {"A": "cnn"}, seeds=1, max_params=9), timings=[])])
    assert run_notebook(name, report, figures=True)[0]["report"].choice is None
    assert "none is recommended. A is excluded: " in str(report.answer)


def test_a_page_does_not_grow_with_the_classes(real, tmp_path):
    names = tuple(f"class {n}" for n in range(600))
    many = with_dataset(own(recast(real, {"A": "cnn"})), classes=600, class_names=names)
    report = Report([many], tmp_path)
    shown = [each for n in ("aggregate", "photos") for each in run_notebook(n, report)[1]]
    assert sum(each._repr_html_().count("<tr") for each in shown) < 300
    for name in ("classes", "recall"):
        assert len(pd.read_csv(tmp_path / f"tables/{name}.csv")) == len(names)


def test_leaks_and_families_are_listed(real, tmp_path):
    leaks = tuple((f"train/<b>{n}.png", f"test/{n}.png") for n in range(30))
    report = Report([with_dataset(own(real), leaks=leaks, family_count=1234)], tmp_path)
    assert "The scores are flattered: 30 pictures" in str(report.answer)
    assert "related photos: 1,234" in said("photos", report)
    assert list(pd.read_csv(tmp_path / "tables/leaks.csv").itertuples(False, None)) == list(leaks)


def test_a_familys_photos_are_shown_in_a_row(real, report, monkeypatch):
    train, figures = report.images("train"), {}
    family = train.paths[3], train.paths[7]
    monkeypatch.setattr(
        Report, "show", lambda _, thing, name, *__, **___: figures.update({name: thing})
    )
    run_notebook("photos", Report([with_dataset(real, family_examples=(family,))]), figures=True)
    sheet = figures["families"].axes[0].images[0].get_array()
    assert (sheet[:8, :8] == train.images[3]).all() and (sheet[:8, 9:17] == train.images[7]).all()


@pytest.mark.filterwarnings("error")  # matplotlib warns when a layout collapses
def test_twelve_models_and_five_seeds_keep_their_own_looks_and_room(real):
    labels = {f"efficient-network-{n}": ("cnn", "vit")[n % 2] for n in range(12)}
    report = Report([recast(real, labels, seeds=5)])
    assert len(set(report.colours.values())) == 12
    for name in ("answer", "accuracy", "differences", "score", "pareto", "runtime", "noise-sweep"):
        figure = report.figure(name)
        figure.draw_without_rendering()
        for ax in figure.axes:
            boxes = [tick.get_window_extent() for tick in ax.get_yticklabels() if tick.get_text()]
            assert all(box.count_overlaps(boxes) == 1 for box in boxes), name
            assert ax.get_window_extent().width > figure.dpi, name


@pytest.fixture(scope="module")
def awkward(real, tmp_path_factory):
    """A whole report's files, with names that mean something in HTML, LaTeX or a spreadsheet."""
    runs = recast(real, {"=<b>&": "cnn", r"_$\frac$": "vit"})
    runs = with_data(runs, classes=AWKWARD, superclasses=(r"$\g$", "<h>") * 5)
    report = Report([own(runs)], tmp_path_factory.mktemp("awkward"))
    shown = [run_notebook(name, report, figures=True)[1] for name in (*COMPARING, "photos")]
    return report, [each for part in shown for each in part]


def test_names_stay_text_in_pages_figures_and_spreadsheets(awkward):
    report, shown = awkward
    html = "".join(each._repr_html_() for each in shown if isinstance(each, Table | Paragraph))
    assert "&lt;b&gt;" in html and "<b>" not in html
    for name in ("learning-curves", "score"):
        assert r"_$\frac$" in [label.get_text() for label in report.figure(name).findobj(Text)]
    for file in report.out.glob("tables/*.csv"):
        cells = [cell for row in csv.reader(file.read_text("utf-8").splitlines()) for cell in row]
        assert not any(cell.startswith(("=", "+", "@")) for cell in cells), file.name
    listed = pd.read_csv(report.out / "tables/classes.csv", keep_default_na=False)["Class"]
    assert listed.str.removeprefix("'").tolist() == AWKWARD
    markdown = (report.out / "tables/classes.md").read_text("utf-8")
    for name in ("&lt;b&gt;", "*a|b*", r"$\frac$"):
        assert f">{name}</td>" in MarkdownIt().enable("table").render(markdown)


def test_whatever_a_notebook_saves_can_be_asked_for_by_its_name(awkward):
    report, _ = awkward
    tables = {file.stem for file in report.out.glob("tables/*.csv")}
    assert tables == set(report.tables) and all(name in report.tables for name in tables)
    figures = [file.stem for file in report.out.glob("figures/*.pdf")]
    assert len(figures) > 15 and [report.figure(name).get_label() for name in figures] == figures


def test_japanese_names_use_a_font_that_has_them(monkeypatch, request):
    request.addfinalizer(style._fonts.cache_clear)
    style._fonts.cache_clear()
    monkeypatch.setattr(style.font_manager, "get_font_names", lambda: ["Arial", "Yu Gothic"])
    (title,) = [
        ax.title for ax in cnnvit.plot.images(np.zeros((1, 4, 4, 3)), ["猫"], columns=1).axes
    ]
    assert title.get_fontfamily() == ["DejaVu Sans", "Yu Gothic"]


def test_a_table_without_rows_is_shown_and_saved(tmp_path):
    table = Table(pd.DataFrame(columns=["Class", "Share (%)"]))
    table.save(tmp_path, "confusions")
    assert "Share (%)" in table._repr_html_()
    assert r"Share (\%)" in (tmp_path / "confusions.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_every_latex_table_compiles(awkward, tmp_path):
    for name, frame in cnnvit.load_report("paper").tables.items():
        Table(frame).save(tmp_path / "tables", name)
    tables = [*awkward[0].out.glob("tables/*.tex"), *tmp_path.glob("tables/*.tex")]
    body = "\n".join(table.read_text("utf-8") for table in tables)
    start = "\\documentclass{article}\\usepackage{booktabs}\\begin{document}\n"
    (tmp_path / "all.tex").write_text(f"{start}{body}\\end{{document}}", "utf-8")
    words = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout[-1500:]

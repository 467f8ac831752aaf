import csv
import os
import shutil
import subprocess
from dataclasses import replace
from functools import partial

import nbformat
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, reseal
from markdown_it import MarkdownIt
from matplotlib.text import Text

from cnnvit.analysis.collect import collect
from cnnvit.analysis.findings import Findings
from cnnvit.records.formats import Completion
from cnnvit.report import style
from cnnvit.report.blocks import Plot, Prose, Section, Table
from cnnvit.report.page import render_page, to_html
from cnnvit.report.report import SECTIONS, load_report
from cnnvit.report.sections import accuracy, answer, mistakes, overview, robustness, training
from cnnvit.study.load import load_study
from cnnvit.study.schema import Weights

AWKWARD = ["<b>", "50%_a&b", "$x$", "=1+1", r"$\frac$", "[1]", "*a|b*", "_é", "#{~^}", "NA"]
PUBLISHED = ROOT / "reports" / "paper"


@pytest.fixture(scope="module")
def evidence(study, trained):
    return weighted(collect(study, trained)[0])


def weighted(evidence):
    """As if the study had set the published weights itself."""
    rule = evidence.study.selection
    return Findings(evidence).what_if(rule.model_copy(update={"weights": rule.weights})).evidence


def recast(evidence, models, seeds=2, classes=None, **selection):
    """The same real records as another grid: `models` maps each label to the arch behind it."""
    old = evidence.study
    data = evidence.data.model_copy(
        update={"classes": classes or evidence.data.classes, "groups": ("$g$", "<h>") * 5}
    )
    study = old.model_copy(
        update={
            "seeds": tuple(range(seeds)),
            "models": {k: old.models[a].model_copy(update={"label": k}) for k, a in models.items()},
            "selection": old.selection.model_copy(update=selection),
        }
    )

    def record(label, seed):
        real = evidence.records[models[label]][seed % 2]
        spec = real.job.spec.model_copy(update={"seed": seed})
        job = replace(real.job, study=study, arch=label, spec=spec, seed=seed)
        return replace(real, job=job, completion=real.completion.model_copy(update={"data": data}))

    records = {label: [record(label, seed) for seed in range(seeds)] for label in models}
    timings = [
        {k: [each[a][s % 2] for s in range(seeds)] for k, a in models.items() if a in each}
        for each in evidence.timings
    ]
    return replace(evidence, study=study, records=records, timings=timings)


def blocks(evidence, *sections):
    """Of these section functions, or else of the whole report."""
    findings = Findings(evidence)
    if sections:
        return [block for section in sections for block in section(findings)]
    return [block for name in SECTIONS for block in SECTIONS[name]([findings])]


def text(made):
    return " ".join(block.text for block in made if isinstance(block, Prose))


@pytest.fixture(scope="module")
def made(evidence):
    return {(type(b), b.name): b for b in blocks(evidence) if not isinstance(b, Prose)}


def drawn(made, name, panel):
    return [line.get_xydata() for line in made[Plot, name].figure.axes[panel].lines]


def test_a_page_does_not_grow_with_the_classes(evidence, tmp_path):
    names = tuple(f"class {n}" for n in range(5000))
    many = recast(evidence, {"A": "cnn"}, classes=names)
    dataset = many.dataset.model_copy(update={"classes": len(names), "name": "own", "digest": "0"})
    made = blocks(replace(many, dataset=dataset), accuracy.classes, mistakes.confusion)
    tables = {b.name: b for b in made if isinstance(b, Table) and b.shown}
    assert sum(table._repr_html_().count("<tr") for table in tables.values()) < 300
    for name in ("classes", "recall"):
        tables[name].save(tmp_path, name)
        assert len(pd.read_csv(tmp_path / f"tables/{name}.csv")) == len(names)


def test_the_accuracy_figure_shows_each_seed(evidence, made):
    for panel, condition in enumerate(("clean", "noise")):
        for arch, points in zip(evidence.archs, drawn(made, "accuracy", panel), strict=True):
            expected = 100 * evidence.scores(arch, condition=condition).mean(axis=1)
            np.testing.assert_allclose(points[:, 0], expected)


def test_curves_show_the_stored_figures(evidence, made):
    for record, points in zip(evidence.all_records, drawn(made, "learning-curves", 1), strict=True):
        np.testing.assert_allclose(points, record.history[["epoch", "val_loss"]])
    for place, arch in enumerate(evidence.archs):
        top1 = 100 * evidence.scores(arch).mean()
        assert drawn(made, "risk-coverage", 0)[place][-1] == pytest.approx([100, 100 - top1])
        best_first = drawn(made, "classes", 0)[place][:, 1]
        listed = made[Table, "classes"].data[f"{evidence.label(arch)}, clean"]
        np.testing.assert_allclose(best_first, sorted(listed, reverse=True))
        at_last = 100 * evidence.scores(arch, condition="sigma:0.2").mean()
        assert drawn(made, "noise-sweep", 0)[place][-1] == pytest.approx([0.2, at_last])
        sure, right = evidence.scores(arch, "confidence"), evidence.scores(arch)
        for x, y in drawn(made, "reliability", place)[1]:
            assert y == pytest.approx(
                right[(sure * 15).astype(int).clip(0, 14) == int(x * 15)].mean()
            )
        latency = drawn(made, "runtime", 0)[place][:, 0]
        np.testing.assert_allclose(latency, [np.median(t.samples_ms) for t in evidence.timed[arch]])


def test_the_heat_map_has_each_family_and_severity_in_its_place(evidence, made):
    axis = made[Plot, "corruptions"].figure.axes[0]
    column = [label.get_text() for label in axis.get_xticklabels()].index("fog")
    cnn, vit = (evidence.scores(arch, condition="fog:4").mean() for arch in evidence.archs)
    sign = {"CNN minus ViT": 100, "ViT minus CNN": -100}[axis.get_title()]
    assert axis.collections[0].get_array()[3, column] == pytest.approx(sign * (cnn - vit))


def test_bars_and_intervals_show_the_findings(evidence, made):
    findings = Findings(evidence)
    (stacked,), (parts,) = (made[Plot, name].figure.axes for name in ("score", "answer"))
    ends = [bar.get_x() + bar.get_width() for bar in stacked.containers[-1]]
    assert ends == pytest.approx(findings.choice.scores.tolist())
    *criteria, together = parts.containers[0].datavalues
    assert criteria == pytest.approx(findings.choice.margin_parts.tolist())
    assert together == pytest.approx(ends[0] - ends[1])
    margin = findings.closest("score").interval
    assert parts.collections[0].get_segments()[-1][:, 0] == pytest.approx([margin.low, margin.high])
    (span,) = made[Plot, "differences"].figure.axes[0].collections[0].get_segments()
    clean = findings.closest("clean").interval
    assert span[:, 0] == pytest.approx([100 * clean.low, 100 * clean.high])
    bars = made[Plot, "collapse"].figure.axes[0].containers[0].datavalues
    answers = evidence.scores("cnn", "prediction", "noise").ravel()
    assert bars[0] == pytest.approx(100 * np.bincount(answers).max() / len(answers))
    point = drawn(made, "pareto", 0)[1][0]
    assert point == pytest.approx(findings.figures.loc["cnn", ["params", "clean"]] * [1e-6, 100])
    assert drawn(made, "flips", 0)[1][-1, 1] == pytest.approx(
        np.diff(findings.choice.utilities["clean"])[0]
    )


def test_groups_pool_their_classes_images(evidence):
    plot, table = blocks(recast(evidence, {"A": "cnn"}), robustness.coarse_groups)
    even = 100 * evidence.scores("cnn")[:, evidence.labels["test", "clean"] % 2 == 0].mean()
    row = table.data["Group"].tolist().index("$g$")
    assert table.data.at[row, "A, clean"] == pytest.approx(even)
    assert plot.figure.axes[0].lines[0].get_xdata()[row] == pytest.approx(even)


def test_the_gallery_starts_with_the_most_confident_mistake(evidence, made):
    best = max(evidence.archs, key=lambda arch: evidence.scores(arch).mean())
    row = np.argmax(evidence.scores(best, "confidence")[0] * ~evidence.scores(best)[0])
    first = made[Plot, "gallery-confident-1"].figure.axes[0]
    assert first.get_title() == str(evidence.labels["test", "clean"][row])
    assert first.images[0].get_array().shape == (8, 17, 3)


def test_a_clear_lead_is_a_choice_and_equal_models_are_a_tie(evidence):
    small = min(evidence.archs, key=lambda arch: evidence.records[arch][0].completion.params)
    by_size = recast(evidence, {"cnn": "cnn", "vit": "vit"}, weights=Weights(params=1))
    assert f"Choose {small}." in text(blocks(by_size, answer.answer))
    told = text(blocks(recast(evidence, {"A": "cnn", "B": "cnn"}), answer.answer))
    assert "It is a tie between A and B." in told and "Choose" not in told


def test_a_tie_whose_interval_leaves_out_zero_says_why(evidence):
    for p_value, explained in ((0.04, True), (0.06, False)):
        findings = Findings(evidence)
        vars(findings)["comparisons"] = [
            replace(c, holm_p=0.2, interval=replace(c.interval, p_value=p_value))
            for c in findings.comparisons
        ]
        assert ("may be chance" in text(answer.answer(findings))) == explained


@pytest.mark.parametrize(
    ("models", "options", "told"),
    [
        ({"A": "cnn"}, {}, "Choose A, the only eligible model."),
        ({"A": "cnn", "B": "vit"}, {"seeds": 1}, "leave out how much training varies"),
        ({"A": "cnn", "B": "vit"}, {"max_params": 9}, "none is recommended. A is excluded: "),
    ],
)
def test_every_section_takes_odd_studies(evidence, models, options, told):
    assert told in text(blocks(recast(evidence, models, **options)))


def test_without_timings_latency_is_left_out_and_the_report_says_so(evidence):
    told = text(blocks(replace(evidence, timings=[])))
    assert "Latency is left out of the score" in told and "No latency is reported" in told


@pytest.mark.filterwarnings("error")  # matplotlib warns when a layout collapses
def test_twelve_models_and_five_seeds_keep_their_own_looks_and_room(evidence):
    labels = {f"efficient-network-{n}": ("cnn", "vit")[n % 2] for n in range(12)}
    assert len({look["color"] for look in style.looks(labels).values()}) == 12
    for plot in blocks(recast(evidence, labels, seeds=5)):
        if isinstance(plot, Plot):
            with style.theme():
                plot.figure.draw_without_rendering()
            for axis in (a for a in plot.figure.axes if a.get_label() != "<colorbar>"):
                boxes = [t.get_window_extent() for t in axis.get_yticklabels() if t.get_text()]
                assert all(box.count_overlaps(boxes) == 1 for box in boxes), plot.name
                assert axis.get_window_extent().width > plot.figure.dpi, plot.name


def test_data_sets_stand_side_by_side_and_twins_are_compared(evidence):
    one = recast(evidence, {"tuned": "cnn", "twin": "vit", "other": "vit"})
    cnn = one.study.models["twin"].model_copy(update={"model": "cnn", "args": {}})
    tuned = cnn.model_copy(update={"weights": "w.pt", "label": "tuned"})
    models = {**one.study.models, "tuned": tuned, "twin": cnn}
    one = replace(one, study=one.study.model_copy(update={"models": models}))
    two = replace(one, dataset=one.dataset.model_copy(update={"name": "second"}))
    every, top1 = [Findings(one), Findings(two)], [100 * one.scores(a).mean() for a in one.archs]

    *_, figure, table = overview.data_sets(every)
    assert table.data["Top-1 (%)"].tolist() == pytest.approx(top1 * 2)
    params = [runs[0].completion.params for runs in one.records.values()]
    drawn = [line.get_xydata()[0] for line in figure.figure.axes[1].lines[1:]]
    np.testing.assert_allclose(drawn, np.c_[np.array(params) * 4 / 2**20, top1])
    *_, gains = overview.pretraining(every)
    assert gains.data["Model"].tolist() == ["tuned"] * 4
    assert gains.data["Gain"][0] == pytest.approx(top1[0] - top1[1])
    alone = [Findings(evidence)]
    assert [*overview.data_sets(alone), *overview.pretraining(alone)] == []


@pytest.fixture(scope="module")
def awkward(evidence, tmp_path_factory):
    """A whole report's files, with names that mean something in HTML, LaTeX or a spreadsheet."""
    out, names = tmp_path_factory.mktemp("awkward"), ["=<b>&", r"_$\frac$"]
    made = blocks(recast(evidence, dict(zip(names, ("cnn", "vit"), strict=True)), classes=AWKWARD))
    Section(made).save(out)
    return out, made, "".join(b._repr_html_() for b in made if not isinstance(b, Plot))


def test_names_stay_text_in_pages_figures_and_spreadsheets(awkward):
    out, made, html = awkward
    assert "&lt;b&gt;" in html and "<b>" not in html
    curves = next(b for b in made if isinstance(b, Plot) and b.name == "learning-curves")
    assert r"_$\frac$" in [label.get_text() for label in curves.figure.findobj(Text)]
    for file in out.glob("tables/*.csv"):
        cells = [cell for row in csv.reader(file.read_text("utf-8").splitlines()) for cell in row]
        assert not any(cell.startswith(("=", "+", "@")) for cell in cells), file.name
    listed = pd.read_csv(out / "tables/classes.csv", keep_default_na=False)["Class"]
    assert listed.str.removeprefix("'").tolist() == AWKWARD
    rendered = MarkdownIt().enable("table").render((out / "tables/classes.md").read_text("utf-8"))
    for name in ("&lt;b&gt;", "*a|b*", r"$\frac$"):
        assert f">{name}</td>" in rendered


def test_each_table_and_figure_is_saved_in_every_form(awkward):
    out, made, _ = awkward
    forms = {Table: ("csv", "md", "tex"), Plot: ("png", "pdf"), Prose: ()}
    expected = [f"{block.name}.{form}" for block in made for form in forms[type(block)]]
    assert sorted(file.name for file in out.glob("*/*")) == sorted(expected)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_every_latex_table_compiles(awkward, tmp_path):
    for name, frame in ((path.stem, pd.read_csv(path)) for path in PUBLISHED.glob("tables/*.csv")):
        Table(name, "", frame).save(tmp_path, name)
    tables = [*awkward[0].glob("tables/*.tex"), *tmp_path.glob("tables/*.tex")]
    body = "\n".join(table.read_text("utf-8") for table in tables)
    start = "\\documentclass{article}\\usepackage{booktabs}\\begin{document}\n"
    (tmp_path / "all.tex").write_text(f"{start}{body}\\end{{document}}", "utf-8")
    words = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout[-1500:]


@pytest.fixture
def browser(tmp_path):
    if not shutil.which("chromedriver"):
        pytest.skip("chromedriver is not installed")
    from selenium.webdriver import Chrome, ChromeOptions, ChromeService

    options = ChromeOptions()
    quiet = ["no-first-run", "disable-background-networking", "disable-component-update"]
    as_root = ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for flag in ("headless", "disable-gpu", "disable-quic", "disable-sync", *quiet, *as_root):
        options.add_argument(f"--{flag}")
    options.add_argument(f"--user-data-dir={tmp_path / 'profile'}")
    options.binary_location = shutil.which("chromium") or ""
    with Chrome(options, ChromeService(shutil.which("chromedriver"))) as opened:
        yield opened


def every(browser, selector, value):
    script = f"return [...document.querySelectorAll('{selector}')].map(e => {value})"
    return browser.execute_script(script)


def test_the_page_stands_alone_in_chromium(browser, tmp_path):
    shutil.copy(PUBLISHED / "report.html", page := tmp_path / "alone.html")
    browser.get(page.as_uri())
    each = partial(every, browser)
    widths = each("img", "e.naturalWidth")
    assert len(widths) == len(load_report("paper")._names(Plot)) and min(widths) > 1000
    assert len(each("table", "1")) == len(list(PUBLISHED.glob("tables/*.csv")))
    assert each("nav a", "e.hash") == each("h2", "'#' + e.id")
    assert each("h2", "e.textContent")[0] == "The answer"
    assert "a margin of 0.0703" in each(".answer", "e.textContent")[0]
    assert each("script, link, pre", "1") == [] and "report.section" not in browser.page_source
    for width in (1400, 500):
        browser.set_window_size(width, 900)
        assert each("html", "e.scrollWidth <= e.clientWidth") == [True]
        tables = each(".table", "[e.querySelectorAll('tr').length, e.scrollHeight, e.clientHeight]")
        assert all((whole > shown + 1) == (rows > 25) for rows, whole, shown in tables)
    assert browser.get_log("browser") == []


def test_the_first_screen_has_the_answer_and_one_picture(browser, tmp_path):
    executed = nbformat.read(ROOT / "notebooks/aggregate.ipynb", 4)
    (page := tmp_path / "page.html").write_text(
        render_page(load_study("paper"), to_html(executed)), "utf-8"
    )
    for width, height in ((1280, 800), (390, 750)):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get(page.as_uri())
        first, second, *_ = every(browser, "img", "e.getBoundingClientRect().toJSON()")
        assert first["bottom"] <= height < second["top"] and first["right"] <= width
        (told,) = every(browser, ".answer", "[e.textContent, e.getBoundingClientRect().bottom]")
        assert told[0].startswith("Choose CNN. Its lead is too") and told[1] < first["top"]
    assert "cell of your own" not in browser.page_source


def test_the_curves_mark_the_kept_epoch_even_if_an_earlier_one_was_as_accurate(study, store):
    run = store.own(store.jobs(study)[0])
    reseal(run / "complete.json", Completion, best_epoch=1)
    assert run.history()["val_top1"].argmax() > 0
    (plot,) = training.curves(Findings(*collect(study, store)))
    assert plot.figure.axes[0].lines[0].get_markevery() == [0]

"""A report's folder and its page, as `cnnvit report` writes them and as Chromium shows them."""

import os
import shutil
from functools import partial
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TINY, complete_study, picture, variant

import cnnvit
from cnnvit.cli import main
from cnnvit.pipeline.plan import resolve
from cnnvit.records.resolved import save_resolved
from cnnvit.report.page import render_page, sections
from cnnvit.study.load import load_study


def report_files(study, store, *flags):
    """With the working folder as the project."""
    assert main(["report", str(study), "--runs", str(store.folder), *flags]) == 0
    (page,) = Path.cwd().glob("reports/**/report.html")
    files = {file.relative_to(page.parent).as_posix() for file in page.parent.rglob("*")}
    return page.read_text("utf-8"), files


def test_a_study_runs_the_shipped_notebooks_unless_it_names_its_own(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "notebooks", "notebooks")
    cells = nbformat.v4.new_markdown_cell("## Mine"), nbformat.v4.new_code_cell("report.say('<i>')")
    mine = nbformat.read("notebooks/tiers.ipynb", 4)
    mine.cells[3:] = cells
    nbformat.write(mine, "notebooks/aggregate.ipynb")

    page, files = report_files(TINY, store)
    assert "Mine" not in page and "How accurate are they?" in page
    executed = {f"{name}.ipynb" for name in ("aggregate", "robustness", "select", "gallery")}
    assert {file for file in files if file.endswith(".ipynb")} == executed
    report = cnnvit.load_report(TINY, store.folder)
    for name in report.tables:
        assert {f"tables/{name}.{form}" for form in ("csv", "md", "tex")} <= files
    assert {"figures/answer.png", "figures/accuracy.pdf", "results.csv", "timing.csv"} <= files

    study = variant(tmp_path, "notebooks: [notebooks/aggregate.ipynb]", "tiny")
    page, files = report_files(study.path, store)
    assert "Mine</h2>" in page and "&lt;i&gt;" in page and "How accurate" not in page
    assert not {"select.ipynb", "figures/answer.png"} & files


def test_own_images_and_their_path_are_in_a_local_report_only(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(60):  # whose labels are at random, so that there are mistakes
        folder = tmp_path / "private-photos" / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        picture(number).save(folder / f"file{number}.png")
    keys = "data: private-photos\nseeds: 11\nmodels: {vit: null}\nbaseline: demo\n"
    keys += "evaluation: {exports: [], corruptions: false, sweep: [], adaptation_images: 0}"
    study = variant(tmp_path, keys)
    study = resolve(study, [], store)
    save_resolved(study, complete_study(study, store))

    page, files = report_files(study.path, store)
    assert str(tmp_path / "private-photos") in page and page.count(">The answer</h2>") == 1
    assert {
        "mistakes.csv",
        "suspects.csv",
        "figures/mistakes.png",
        "figures/confusion.png",
    } <= files
    report = cnnvit.load_report(study, store.folder)
    listed, matrix = pd.read_csv("reports/local/mine/mistakes.csv"), report.tables["confusion"]
    counts = matrix.set_index("True class").to_numpy()
    assert len(listed) == counts.sum() - np.trace(counts) > 0 and report.choice is None

    shutil.rmtree("reports")
    page, files = report_files(study.path, store, "--publish")
    assert str(tmp_path) not in page and "figures/confusion.png" in files
    unwanted = "mistakes", "suspects", "gallery", ".pdf", ".ipynb"
    assert not [file for file in files if any(word in file for word in unwanted)]
    assert "The surest mistakes" not in page and "What next?" in page
    assert 'href="../index.html"' in page and 'href="../demo/report.html"' in page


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


@pytest.fixture
def page(tmp_path):
    """Of `paper`, from the outputs that its notebooks are stored with."""
    names = "aggregate", "reproduction", "robustness", "select"
    executed = (nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4) for name in names)
    found = [section for notebook in executed for section in sections(notebook)]
    (tmp_path / "page.html").write_text(render_page(load_study("paper"), found), "utf-8")
    return (tmp_path / "page.html").as_uri()


@pytest.mark.parametrize(("width", "height"), [(1280, 800), (390, 750)])
def test_the_page_can_be_read_in_chromium(browser, page, width, height):
    screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(page)
    each, box = partial(every, browser), "e.getBoundingClientRect().toJSON()"

    (answer,) = each(".answer", "e.textContent")
    assert answer.startswith("Choose CNN. Its lead is too") and "on a GPU" in answer
    first = each("img", box)[0]
    assert each(".answer", box)[0]["bottom"] < first["top"] < first["bottom"] <= height
    assert each("nav a", "e.hash") == each("section > h2, #more", "'#' + e.id")
    assert "How does it compare with earlier studies?" not in each("h2", "e.textContent")
    assert each("script, link, pre, .dataframe", "1") == []
    assert min(map(len, each("img", "e.alt"))) > 40

    each("details", "e.open = true")
    assert each("html", "e.scrollWidth <= e.clientWidth") == [True]
    # The smallest type is 9 points, which is 12.5 pixels at a figure's own width.
    assert min(each("img", "12.5 * e.clientWidth / e.getAttribute('width')")) >= 9
    assert all(each(".table", "e.scrollHeight <= e.clientHeight + 1"))
    verdicts = each("[data-title=Verdict], [data-title=Choice]", box)
    names = each(".cards td:first-child", box)
    assert len(verdicts) == len(names) > 25
    for name, verdict in zip(names, verdicts, strict=True):
        assert name["left"] >= 0 and verdict["right"] <= width
        assert verdict["bottom"] - name["top"] < height / 4
    assert browser.get_log("browser") == []

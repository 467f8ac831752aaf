"""The docs' links lead somewhere, and the figures on the front pages are the published results."""

import re
from urllib.parse import unquote, urlsplit

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from helpers import ROOT
from markdown_it import MarkdownIt

INDEX = ROOT / "reports/index.html"
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "notebooks/README.md",
    INDEX,
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("examples/*/README.md")),
]
CIFAR, TINY = "cifar10-subset", "tiny-imagenet-subset"


def figure(arch, condition="clean", metric="top1", **others):
    return {"arch": arch, "condition": condition, "metric": metric, **others}


# Each study's percentages on the index page, in the order in which it gives them.
QUOTED = {
    "paper": [figure("cnn"), figure("vit"), figure("vit", "noise"), figure("cnn", "noise")],
    "tuned": [figure("cnn"), figure("vit"), figure("vit", "noise"), figure("cnn", "noise")],
    "budgets": [
        *map(figure, ["cnn-250k", "vit-250k", "cnn-60k", "vit-60k"]),
        figure("vit-60k", "noise"),
        figure("cnn-60k", "noise"),
    ],
    "frontier": [figure("cnn"), figure("vit"), figure("cnn", "noise"), figure("vit", "noise")],
    "robust": [figure("cnn"), figure("vit"), figure("cnn", "noise"), figure("vit", "noise")],
    "transfer-small": [
        *map(figure, ["cnn", "vit", "cnn-scratch", "vit-scratch"]),
        figure("vit", "noise"),
        figure("cnn", "noise"),
    ],
    "lightweight-small": [
        figure("efficientnet-b0", dataset=CIFAR),
        figure("efficientnet-b0", dataset=TINY),
        figure("mobilenet-v3", dataset=CIFAR),
        figure("mobilenet-v3", dataset=TINY),
    ],
    "lightweight-cifar100": [
        figure("mobilenet-v3"),
        figure("mobilenet-v3-scratch"),
        figure("mobilenet-v3", metric="top5"),
        figure("mobilenet-v3-scratch", metric="top5"),
    ],
    "trashnet": [figure("dinov2-frozen"), figure("mobilenet-v4-256-frozen")],
}


def read(page):
    text = page.read_text("utf-8")
    if page.suffix == ".md":
        text = MarkdownIt().enable("table").render(text)
    return BeautifulSoup(text, "html.parser")


def anchors(page):
    """A heading in Markdown gets the anchor that GitHub gives it."""
    if page.suffix != ".md":
        return {tag["id"] for tag in read(page).select("[id]")}
    headings = [tag.get_text().lower() for tag in read(page).select("h1, h2, h3, h4")]
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def relative_links(page):
    addresses = [tag.get("href") or tag["src"] for tag in read(page).select("[href], [src]")]
    return [link for link in map(urlsplit, addresses) if not link.scheme]


def broken_links(page):
    broken = []
    for link in relative_links(page):
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
            broken.append(link.geturl())
    return broken


def percentages(text):
    return re.findall(r"[\d.]+%", text)


def published(study, figures):
    results = pd.read_csv(ROOT / f"reports/{study}/results.csv")
    results = results.query("variant == 'base' and split == 'test'")
    found = []
    for wanted in figures:
        is_wanted = (results[list(wanted)] == pd.Series(wanted)).all(axis=1)
        found.append(f"{results.loc[is_wanted, 'value'].mean():.1%}")
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_anchor_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A report's `folder`\n\n[a](#a-reports-folder) [b](page.md#no) ![c](no.png)")
    assert broken_links(page) == ["page.md#no", "no.png"]


def test_the_notebooks_readme_needs_nothing_that_init_does_not_copy():
    links = relative_links(ROOT / "notebooks/README.md")
    assert not [link.path for link in links if "/" in link.path]


def test_the_index_has_every_published_study_in_order():
    sections = read(INDEX).select("section")
    assert [section["id"] for section in sections] == list(QUOTED)
    assert set(QUOTED) == {page.parent.name for page in ROOT.glob("reports/*/report.html")}
    for section in sections:
        assert section.find("a", href=f"{section['id']}/report.html")


@pytest.mark.parametrize("study", QUOTED)
def test_the_index_quotes_the_results(study):
    told = read(INDEX).find(id=study).get_text()
    assert percentages(told) == published(study, QUOTED[study])


def test_the_readme_quotes_the_results():
    paper = [figure("cnn"), figure("vit"), figure("cnn", "noise"), figure("vit", "noise")]
    robust = [figure("cnn"), figure("cnn", "noise"), figure("vit"), figure("vit", "noise")]
    quoted = percentages(read(ROOT / "README.md").get_text())
    assert quoted == published("paper", paper) + published("robust", robust)

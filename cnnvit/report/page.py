"""Executed notebooks -> one self-contained page, with contents and without code."""

import io
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator
from html import escape
from importlib.resources import files
from itertools import takewhile
from pathlib import Path

from jinja2 import Environment
from markdown_it import MarkdownIt
from nbformat import NotebookNode, v4
from PIL import Image

from cnnvit.study.schema import Study

HIDDEN_TAG, SECTION = "not-in-report", "report.section("


def read_notebook(path: Path, study: Study) -> NotebookNode:
    """It is saved again without this machine's paths and clock, which papermill records."""
    notebook = v4.reads(path.read_text("utf-8"))  # papermill has validated it
    notebook.metadata.pop("papermill", None)
    named = study.name if study.path.parent.name == "params" else study.path.name
    for cell in notebook.cells:
        tags = cell.metadata.get("tags")
        cell.metadata = {"tags": tags} if tags else {}
        if tags == ["injected-parameters"]:
            cell.source = f"# Parameters\nstudy = {json.dumps(named, ensure_ascii=False)}"
            cell.id = "injected"
    path.write_bytes(f"{v4.writes(notebook)}\n".encode())
    return notebook


def to_html(notebook: NotebookNode) -> str:
    return "\n".join(_parts(notebook))


def render_page(study: Study, body: str, link: tuple[str, str] | None = None) -> str:
    """`link` is another page's file, and what to call it."""
    contents: dict[str, str] = {}

    def anchored(heading: re.Match[str]) -> str:
        anchor = re.sub(r"\W+", "-", heading[1].lower()).strip("-")
        contents[anchor] = heading[1]
        return f'<h2 id="{anchor}">{heading[1]}</h2>'

    body = re.sub(r"<h2>(.*?)</h2>", anchored, body)
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = Environment(autoescape=True).from_string(template)
    title = study.title or study.name
    return page.render(title=title, study=study, contents=contents, body=body, link=link)


def compacted(page: str) -> str:
    """With the same pixels as WebP, which takes a quarter less room."""

    def webp(png: re.Match[str]) -> str:
        picture, small = Image.open(io.BytesIO(b64decode(png[1]))).convert("RGB"), io.BytesIO()
        picture.save(small, "webp", lossless=True, method=1, quality=30)
        return f'src="data:image/webp;base64,{b64encode(small.getvalue()).decode()}"'

    return re.sub(r'src="data:image/png;base64,([^"]*)"', webp, page)


def _parts(notebook: NotebookNode) -> Iterator[str]:
    """A question is left out if the sections that would answer it do not apply to the study."""
    cells = [cell for cell in notebook.cells if HIDDEN_TAG not in cell.metadata.get("tags", ())]
    for place, cell in enumerate(cells):
        answers = list(takewhile(lambda c: c.source.startswith(SECTION), cells[place + 1 :]))
        if cell.cell_type == "markdown" and (not answers or any(c.outputs for c in answers)):
            yield MarkdownIt().render(cell.source)
        for output in cell.get("outputs", ()):
            if "image/png" in (data := output.get("data", {})):
                source = f"data:image/png;base64,{data['image/png'].strip()}"
                width = output.metadata.get("image/png", {}).get("width", "100%")
                yield f'<img alt="{escape(data["text/plain"])}" width="{width}" src="{source}">'
            elif "text/html" in data:
                yield data["text/html"]

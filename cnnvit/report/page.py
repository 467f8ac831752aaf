"""Executed notebooks -> one self-contained page, with contents and without code."""

import re
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files

from jinja2 import Environment
from markdown_it import MarkdownIt
from nbformat import NotebookNode

from cnnvit.study.schema import Study

HIDDEN_TAG, ANSWER_TAG = "not-in-report", "answer"


def render_page(
    study: Study, notebooks: Iterable[NotebookNode], link: tuple[str, str] | None = None
) -> str:
    """`link` is another page's file, and what to call it."""
    contents: dict[str, str] = {}

    def anchored(heading: re.Match[str]) -> str:
        anchor = re.sub(r"\W+", "-", heading[1].lower()).strip("-")
        contents[anchor] = heading[1]
        return f'<h2 id="{anchor}">{heading[1]}</h2>'

    body = "\n".join(part for notebook in notebooks for part in _parts(notebook))
    body = re.sub(r"<h2>(.*?)</h2>", anchored, body)
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = Environment(autoescape=True).from_string(template)
    title = study.title or study.name
    return page.render(title=title, study=study, contents=contents, body=body, link=link)


def _parts(notebook: NotebookNode) -> Iterator[str]:
    for cell in notebook.cells:
        if HIDDEN_TAG in cell.metadata.get("tags", ()):
            continue
        if cell.cell_type == "markdown":
            yield MarkdownIt().render(cell.source)
        for data in (output.get("data", {}) for output in cell.get("outputs", ())):
            if "image/png" in data:
                source = f"data:image/png;base64,{data['image/png'].strip()}"
                yield f'<img alt="{escape(data["text/plain"])}" src="{source}">'
            elif "text/html" in data:
                yield data["text/html"]


def answer_text(notebook: NotebookNode) -> str:
    cells = [cell for cell in notebook.cells if ANSWER_TAG in cell.metadata.get("tags", ())]
    shown = [output["data"] for cell in cells for output in cell.outputs if "data" in output]
    return "\n".join(data["text/plain"] for data in shown)

"""Executed notebooks -> one self-contained page, with contents and without code.

A Markdown cell that begins with a second-level heading starts a section, which the tag `folded`
closes. A section whose code shows nothing is left out.
"""

import io
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment
from markdown_it import MarkdownIt
from nbformat import NotebookNode, v4
from PIL import Image

from cnnvit.report.display import paragraphs
from cnnvit.report.notebooks import HIDDEN
from cnnvit.study.schema import Study

PHONE_PIXELS = 480  # a wider figure would be too small to read if it were shrunk to fit


@dataclass
class Section:
    heading: str = ""
    folded: bool = False
    parts: list[str] = field(default_factory=list)  # of HTML
    has_code: bool = False
    has_output: bool = False

    @property
    def anchor(self) -> str:
        return re.sub(r"\W+", "-", self.heading.lower()).strip("-")


def read_notebook(path: Path, parameters: Mapping[str, object]) -> NotebookNode:
    """It is saved again with these parameters, and without this machine's paths and clock."""
    notebook = v4.reads(path.read_text("utf-8"))  # papermill has validated it
    notebook.metadata.pop("papermill", None)
    for cell in notebook.cells:
        tags = cell.metadata.get("tags")
        cell.metadata = {"tags": tags} if tags else {}
        if tags == ["injected-parameters"]:
            lines = [f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in parameters.items()]
            cell.source = "\n".join(["# Parameters", *lines])
            cell.id = "injected"
    path.write_bytes(f"{v4.writes(notebook)}\n".encode())
    return notebook


def has_failed(path: Path, tag: str) -> bool:
    """Whether an executed notebook stopped in a cell with this tag."""
    cells = v4.reads(path.read_text("utf-8")).cells if path.is_file() else []
    tagged = [cell for cell in cells if tag in cell.metadata.get("tags", ())]
    return any(output.output_type == "error" for cell in tagged for output in cell.outputs)


def sections(notebook: NotebookNode, compact: bool = False) -> list[Section]:
    """`compact` packs the figures as WebP, which takes longer and a quarter less room."""
    found, markdown = [Section()], MarkdownIt()
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", ())
        if HIDDEN in tags:
            continue
        if cell.cell_type == "markdown":
            tokens = markdown.parse(cell.source)
            if tokens and tokens[0].tag == "h2":
                found.append(Section(tokens[1].content, "folded" in tags))
                tokens = tokens[3:]
            found[-1].parts.append(markdown.renderer.render(tokens, markdown.options, {}))
        found[-1].has_code |= cell.cell_type == "code"
        for output in cell.get("outputs", ()):
            if "section" in output.get("metadata", {}):
                found.append(Section(output.metadata.section))
                continue
            for html in _html(output, compact):
                found[-1].parts.append(html)
                found[-1].has_output = True
    return [each for each in found if each.has_output or (each.parts and not each.has_code)]


def _html(output: NotebookNode, compact: bool) -> Iterator[str]:
    data = output.get("data", {})
    if "image/png" in data:
        about, kind, encoded = output.metadata.get("image/png", {}), "png", data["image/png"]
        picture = Image.open(io.BytesIO(b64decode(encoded)))
        if compact:
            file = io.BytesIO()
            picture.convert("RGB").save(file, "webp", lossless=True, method=1, quality=30)
            kind, encoded = "webp", b64encode(file.getvalue()).decode()
        width, alt = int(about.get("width", picture.width)), escape(about.get("alt", "A figure"))
        yield (
            f'<div class="figure{" wide" if width > PHONE_PIXELS else ""}">'
            f'<img alt="{alt}" width="{width}" src="data:image/{kind};base64,{encoded.strip()}">'
            "</div>"
        )
    elif "text/html" in data:
        yield data["text/html"]


def render_page(
    study: Study, found: list[Section], links: Mapping[str, str] = {}, paths: Sequence[str] = ()
) -> str:
    """`links` maps other pages to what to call them, and `paths` says where the data was read."""
    distinct: dict[object, Section] = {}
    for section in found:  # two notebooks may open with the answer
        distinct.setdefault(section.heading or id(section), section)
    opened = [section for section in distinct.values() if not section.folded]
    folded = [section for section in distinct.values() if section.folded]
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = Environment(autoescape=True).from_string(template)
    return page.render(study=study, opened=opened, folded=folded, links=links, paths=paths)


def notes_section(study: Study) -> Section:
    """The first paragraph of a study's note comes before the answer. These are the others."""
    others = paragraphs(study.note or "")[1:]
    return Section("About this study", parts=[each._repr_html_() for each in others])

"""What a report is made of, and how each part is shown in a notebook and saved as files.

All text here is plain text. It is escaped on the way out, so a user's names stay names.
"""

import io
import re
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image
from tabulate import tabulate

from cnnvit.analysis.results import write_csv

DPI = 150
NO_MATH = "tex2jax_ignore mathjax_ignore"  # or JupyterLab would typeset what lies between two $
LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "},
    **{"[": "{[}", "*": "{*}"},  # at the start of a row they would be options of the \\ before it
    **{"σ": r"$\sigma$", "×": r"$\times$", "−": "$-$", "–": "--"},
}
Bundle = dict[str, Any]  # one notebook output, by MIME type


@dataclass(frozen=True)
class Prose:
    text: str
    kind: Literal["plain", "answer", "note", "item", "heading", "question", "caption"] = "plain"

    def outputs(self, out: Path | None, suffix: str) -> list[Bundle]:
        if self.kind == "question":  # the page lists it in its contents
            return [{"text/plain": self.text, "text/html": f"<h2>{escape(self.text)}</h2>"}]
        tag = "h3" if self.kind == "heading" else "p"
        html = f'<{tag} class="{self.kind} {NO_MATH}">{escape(self.text)}</{tag}>'
        return [{"text/plain": self.text, "text/html": html}]


@dataclass(frozen=True)
class Table:
    """`formats` has a format specification for each column of numbers."""

    name: str
    caption: str
    data: pd.DataFrame
    formats: dict[str, str] = field(default_factory=dict)
    most_rows: int | None = None  # that are shown; the CSV file has them all

    @property
    def rows(self) -> list[list[str]]:
        """The header, then the body, as shown."""
        specs = [self.formats.get(column, "") for column in self.data]
        shown = self.data.iloc[: self.most_rows]
        body = [list(map(_cell, row, specs)) for row in shown.itertuples(index=False)]
        return [list(self.data), *body]

    @property
    def _sides(self) -> list[str]:
        return ["right" if column in self.formats else "left" for column in self.data]

    def markdown(self) -> str:
        header, *body = (list(map(markdown_text, row)) for row in self.rows)
        sides = self._sides if body else None
        return tabulate(body, header, "pipe", colalign=sides, disable_numparse=True) + "\n"

    def latex(self) -> str:
        """Needs the booktabs package."""
        header, *body = (
            " & ".join(cell.translate(str.maketrans(LATEX)) for cell in row) + r" \\"
            for row in self.rows
        )
        begin = rf"\begin{{tabular}}{{{''.join(side[0] for side in self._sides)}}}"
        lines = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
        return "\n".join(lines) + "\n"

    def outputs(self, out: Path | None, suffix: str) -> list[Bundle]:
        if out:
            stem = _place(out / "tables", self.name + suffix)
            write_csv(self.data, Path(f"{stem}.csv"))
            Path(f"{stem}.md").write_bytes(self.markdown().encode())
            Path(f"{stem}.tex").write_bytes(self.latex().encode())
        header, *body = (
            "".join(
                f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>'
                for cell, side in zip(row, self._sides, strict=True)
            )
            for row, tag in zip(self.rows, ["th", *["td"] * len(self.data)], strict=False)
        )
        lines = "".join(f"<tr>{row}</tr>\n" for row in body)
        table = f"<table><thead><tr>{header}</tr></thead>\n<tbody>{lines}</tbody></table>"
        html = f'<div class="table {NO_MATH}">{table}</div>'
        caption = Prose(self.caption, "caption").outputs(out, suffix)
        return [{"text/plain": self.markdown(), "text/html": html}, *caption]


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    figure: Figure

    def png(self) -> bytes:
        """With a palette, which makes the file a third of the size."""
        drawn, small = io.BytesIO(), io.BytesIO()
        self.figure.savefig(drawn, format="png", dpi=DPI, pil_kwargs={"compress_level": 0})
        picture = Image.open(drawn).convert("RGB")
        if not any(axis.images for axis in self.figure.axes):
            picture = picture.quantize(256, Image.Quantize.FASTOCTREE)
        picture.save(small, format="png", optimize=True)
        return small.getvalue()

    def outputs(self, out: Path | None, suffix: str) -> list[Bundle]:
        png = self.png()
        if out:
            stem = _place(out / "figures", self.name + suffix)
            Path(f"{stem}.png").write_bytes(png)
            self.figure.set_layout_engine("none")  # the PNG has settled it
            self.figure.savefig(f"{stem}.pdf", metadata={"CreationDate": None})
        caption = Prose(self.caption, "caption").outputs(out, suffix)
        return [{"text/plain": f"Figure: {self.name}", "image/png": png}, *caption]


Block = Prose | Table | Plot


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(text.split()))


def _cell(value: Any, spec: str) -> str:
    if pd.isna(value):
        return "–"
    return format(value, spec).replace("-", "−") if spec else str(value)


def _place(folder: Path, name: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name

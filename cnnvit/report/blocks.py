"""What a report is made of, and how each part is shown in a notebook and saved as files.

All text here is plain text. It is escaped on the way out, so a user's names stay names.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Literal

import pandas as pd
from pandas.api.types import is_float_dtype

from cnnvit.analysis.results import write_csv
from cnnvit.errors import writing
from cnnvit.report.style import Figure, theme

NO_MATH = "tex2jax_ignore mathjax_ignore"  # or JupyterLab would typeset what lies between two $
# pandas' own escaping knows none of the last three lines.
LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "},
    **{"[": "{[}", "*": "{*}"},  # at the start of a row they would be options of the \\ before it
    **{"σ": r"$\sigma$", "×": r"$\times$", "−": "$-$", "–": "--"},
}
# How the numbers in these columns are written, in whichever table.
FORMATS = {
    **dict.fromkeys(["Parameters", "MACs", "Images a second", "Memory (MiB)"], ",.0f"),
    **dict.fromkeys(["TFLOPs", "Training TFLOPs", "Search TFLOPs"], ",.1f"),
    **dict.fromkeys(["Seconds", "Training seconds"], ",.1f"),
    **dict.fromkeys(["p50 (ms)", "p95 (ms)", "Median latency (ms)", "p95 latency (ms)"], ".3f"),
    **{"Gap": "+.4f", "Holm p": ".2g", "Seeds to settle": ".0f"},
}


@dataclass(frozen=True)
class Prose:
    text: str
    kind: Literal["plain", "answer", "note", "item", "heading", "question", "caption"] = "plain"

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        if self.kind == "question":  # the page lists it in its contents
            return f"<h2>{escape(self.text)}</h2>"
        tag = "h3" if self.kind == "heading" else "p"
        text = escape(self.text)
        if self.kind == "answer":  # its first sentence names the model
            text = re.sub(r"^.*?\.(?= |$)", r"<strong>\g<0></strong>", text)
        return f'<{tag} class="{self.kind} {NO_MATH}">{text}</{tag}>'


def paragraphs(text: str, kind: Literal["plain", "note"] = "plain") -> list[Prose]:
    return [Prose(" ".join(part.split()), kind) for part in text.split("\n\n") if part.strip()]


@dataclass(frozen=True)
class Table:
    """Floats are written as `formats` or FORMATS says for their column, or else as `floats`."""

    name: str
    caption: str
    frame: pd.DataFrame
    floats: str = ".2f"
    formats: dict[str, str] = field(default_factory=dict)
    most_rows: int | None = None  # that are shown; the CSV file has them all
    dataset: str | None = None  # in a study of several
    shown: bool = True  # or it is only a CSV file and a DataFrame

    @property
    def data(self) -> pd.DataFrame:
        """A copy, with a named index as its first column."""
        return self.frame.reset_index(drop=not any(self.frame.index.names)).rename_axis(
            columns=None
        )

    @cached_property
    def _sides(self) -> list[str]:
        numbers = self.data.select_dtypes("number")
        return ["right" if column in numbers else "left" for column in self.data]

    @cached_property
    def _cells(self) -> pd.DataFrame:
        def write(column: pd.Series) -> pd.Series:
            spec = (FORMATS | self.formats).get(column.name, self.floats * is_float_dtype(column))
            number = lambda value: format(value, spec).replace("-", "−")  # noqa: E731
            return column.astype(object).map(number if spec else str, na_action="ignore")

        cells = self.data.iloc[: self.most_rows].apply(write).astype(object).fillna("–")
        return cells.replace({"Holm p": {"0": "<1e-300"}})  # too small for a float

    def _written(self, escaped: Callable[[str], str]) -> pd.DataFrame:
        cells = [list(map(escaped, row)) for row in self._cells.to_numpy()]
        return pd.DataFrame(cells, columns=list(map(escaped, self._cells)), dtype=object)

    def __repr__(self) -> str:
        """In Markdown."""
        sides = self._sides if len(self.frame) else None
        cells = self._written(markdown_text)
        return cells.to_markdown(index=False, colalign=sides, disable_numparse=True) + "\n"

    def _repr_html_(self) -> str:
        kind = "sides-" + "".join(side[0] for side in self._sides)  # shared by tables aligned alike
        rules = "".join(
            f".{kind} tr > :nth-child({n}) {{text-align: {side} !important}}"
            for n, side in enumerate(self._sides, 1)
        )
        cells = self._written(escape)
        head = "".join(f"<th>{cell}</th>" for cell in cells)
        rows = ("".join(f"<td>{cell}</td>" for cell in row) for row in cells.to_numpy())
        body = "".join(f"<tr>{row}</tr>\n" for row in rows)
        return (
            f'<div class="table {kind} {NO_MATH}"><style>{rules}</style>'
            f"<table><thead><tr>{head}</tr></thead>\n<tbody>{body}</tbody></table></div>"
        )

    def save(self, folder: Path, stem: str) -> None:
        """The LaTeX needs the booktabs package."""
        (folder := folder / "tables").mkdir(parents=True, exist_ok=True)
        write_csv(self.data, folder / f"{stem}.csv")
        if self.name == "mistakes":  # people open it, so it lies beside the page
            (folder / f"{stem}.csv").replace(folder.parent / f"{stem}.csv")
        if not self.shown:
            return
        cells = self._written(lambda text: text.translate(str.maketrans(LATEX))).style.hide()
        latex = cells.to_latex(hrules=True, column_format="".join(s[0] for s in self._sides))
        (folder / f"{stem}.md").write_bytes(repr(self).encode())
        (folder / f"{stem}.tex").write_bytes(latex.encode())


@dataclass(frozen=True)
class Plot:
    """A figure that is drawn only when it is asked for."""

    name: str
    caption: str
    draw: Callable[[], Figure]
    dataset: str | None = None  # in a study of several

    def new_figure(self) -> Figure:
        with theme():
            figure = self.draw()
        figure.set_label(self.name)
        return figure

    figure = cached_property(new_figure)

    @cached_property
    def _png(self) -> tuple[bytes, dict[str, int]]:
        return self.figure._repr_png_()

    def __repr__(self) -> str:
        return f"Figure: {self.name}"

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self._png

    def save(self, folder: Path, stem: str) -> None:
        (folder := folder / "figures").mkdir(parents=True, exist_ok=True)
        (folder / f"{stem}.png").write_bytes(self._png[0])
        self.figure.set_layout_engine("none")  # the PNG has settled it
        self.figure.savefig(folder / f"{stem}.pdf", metadata={"CreationDate": None})


Block = Prose | Table | Plot


@dataclass(frozen=True)
class Section:
    """Sentences, tables and figures that show themselves in a notebook. `str` gives the first."""

    blocks: list[Block]

    def __repr__(self) -> str:
        return "\n".join(block.text for block in self.blocks if isinstance(block, Prose))

    def _ipython_display_(self) -> None:
        """What is printed here is for the notebook's reader, and stays off the page."""
        from IPython.display import display

        for block in self.blocks:
            if isinstance(block, Prose):
                display(block)
                continue
            if isinstance(block, Table) and not block.shown:
                continue
            on = f".on({block.dataset!r})" if block.dataset else ""
            ask = "tables[{!r}]" if isinstance(block, Table) else "figure({!r})"
            print(f"In a cell of your own, this is report{on}.{ask.format(block.name)}:")
            display(block, Prose(block.caption, "caption"))

    def save(self, folder: Path) -> None:
        with writing(folder):
            for block in self.blocks:
                if not isinstance(block, Prose):
                    suffix = re.sub(r"[^\w-]+", "-", f"-{block.dataset}") if block.dataset else ""
                    block.save(folder, block.name + suffix)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(text.split()))

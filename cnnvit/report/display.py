"""How sentences, tables and figures appear in a notebook, and how they are saved as files.

All text comes as plain text. It is escaped on the way out, so a user's names stay names.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Literal

import pandas as pd
from pandas.api.types import is_float_dtype, is_integer_dtype

from cnnvit.analysis.results import write_csv

Kind = Literal["plain", "answer", "note", "item", "step", "heading", "question", "caption"]
NO_MATH = "tex2jax_ignore mathjax_ignore"  # or JupyterLab would typeset what lies between two $
# pandas' own escaping knows none of the last three lines.
LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "},
    **{"[": "{[}", "*": "{*}"},  # at the start of a row they would be options of the \\ before it
    **{"σ": r"$\sigma$", "×": r"$\times$", "−": "$-$", "–": "--", "÷": r"$\div$"},
}
MOST_OPEN_ROWS = 25
VERDICTS = {"Verdict", "The order", "Standing", "Choice", "Fate"}  # a phone must not hide these


@dataclass(frozen=True)
class Paragraph:
    text: str
    kind: Kind = "plain"
    command: str = ""  # to type, which ends it

    def __repr__(self) -> str:
        return f"{self.text} {self.command}" if self.command else self.text

    def _repr_html_(self) -> str:
        tag = {"question": "h2", "heading": "h3"}.get(self.kind, "p")
        text = escape(self.text)
        if self.kind == "answer":  # its first sentence names the model
            text = re.sub(r"^.*?\.(?= |$)", r"<strong>\g<0></strong>", text)
        if self.command:
            text += f' <code class="command">{escape(self.command)}</code>'
        return f'<{tag} class="{self.kind} {NO_MATH}">{text}</{tag}>'


@dataclass(frozen=True)
class Prose:
    """Paragraphs that show themselves in a notebook. `str` gives their text."""

    paragraphs: list[Paragraph]

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.paragraphs))

    def _repr_html_(self) -> str:
        return "\n".join(paragraph._repr_html_() for paragraph in self.paragraphs)


def paragraphs(text: str, kind: Kind = "plain") -> list[Paragraph]:
    return [Paragraph(" ".join(part.split()), kind) for part in text.split("\n\n") if part.strip()]


def flat(frame: pd.DataFrame) -> pd.DataFrame:
    """A copy, with a named index as its first columns."""
    return frame.reset_index(drop=not any(frame.index.names)).rename_axis(columns=None)


@dataclass(frozen=True)
class Table:
    """Floats are written as `formats` says for their column, or else as `floats`."""

    frame: pd.DataFrame  # flat
    caption: str = ""
    floats: str = ".2f"
    formats: Mapping[str, str] = field(default_factory=dict)
    folded: bool = False
    rows: int = 200  # that are shown; the CSV file has them all

    @cached_property
    def _sides(self) -> list[str]:
        numbers = self.frame.select_dtypes("number")
        return ["right" if column in numbers else "left" for column in self.frame]

    def _written(self, column: pd.Series) -> pd.Series:
        spec = ""
        if is_float_dtype(column):
            spec = self.floats
        elif is_integer_dtype(column) and column.name != "Seed":
            spec = ","
        spec = self.formats.get(column.name, spec)

        def write(value: object) -> str:
            return format(value, spec).replace("-", "−") if spec else str(value)

        return column.astype(object).map(write, na_action="ignore")

    @cached_property
    def _texts(self) -> pd.DataFrame:
        texts = self.frame.head(self.rows).apply(self._written).astype(object).fillna("–")
        return texts.replace({"Holm p": {"0": "<1e-300"}})  # too small for a float

    def _escaped(self, escaped: Callable[[str], str]) -> pd.DataFrame:
        cells = [list(map(escaped, row)) for row in self._texts.to_numpy()]
        return pd.DataFrame(cells, columns=[escaped(str(c)) for c in self._texts], dtype=object)

    def __repr__(self) -> str:
        """In Markdown."""
        sides = self._sides if len(self.frame) else None
        cells = self._escaped(markdown_text)
        return cells.to_markdown(index=False, colalign=sides, disable_numparse=True) + "\n"

    def _repr_html_(self) -> str:
        cells = self._escaped(escape)
        head, body = "", ""
        for title, side in zip(cells, self._sides, strict=True):
            head += f'<th style="text-align:{side}">{title}</th>'
        as_cards = bool(VERDICTS & set(cells))
        for row in cells.to_numpy():
            body += "<tr>"
            for title, side, text in zip(cells, self._sides, row, strict=True):
                named = f' data-title="{title}"' if as_cards else ""
                aligned = ' style="text-align:left"' if side == "left" else ""
                body += f"<td{named}{aligned}>{text}</td>"
            body += "</tr>\n"

        caption = self.caption
        if len(self.frame) > self.rows:
            caption += f" These are the first {self.rows} rows, and the CSV file has them all."
        html = (
            f'<div class="table{" cards" if as_cards else ""} {NO_MATH}">'
            f"<table><thead><tr>{head}</tr></thead>\n<tbody>{body}</tbody></table></div>"
            + Paragraph(caption, "caption")._repr_html_()
        )
        if self.folded or len(cells) > MOST_OPEN_ROWS:
            title = escape(self.caption.partition(". ")[0].rstrip("."))
            return f'<details class="{NO_MATH}"><summary>Table: {title}</summary>{html}</details>'
        return html

    def save(self, folder: Path, stem: str) -> None:
        """As CSV and, unless it is never shown, as Markdown and as LaTeX for booktabs."""
        folder.mkdir(parents=True, exist_ok=True)
        write_csv(self.frame, folder / f"{stem}.csv", for_excel=not self.rows)
        if not self.rows:
            return
        cells = self._escaped(lambda text: text.translate(str.maketrans(LATEX)))
        head, *body = [" & ".join(row) + r" \\" for row in (cells.columns, *cells.to_numpy())]
        sides = "".join(side[0] for side in self._sides)
        lines = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", head, r"\midrule", *body]
        lines += [r"\bottomrule", r"\end{tabular}", ""]
        (folder / f"{stem}.md").write_bytes(repr(self).encode())
        (folder / f"{stem}.tex").write_bytes("\n".join(lines).encode())


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(text.split()))


def listing(items: Iterable[object]) -> str:
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last

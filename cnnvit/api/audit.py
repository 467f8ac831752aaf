"""`cnnvit data`: what a data set holds, and what in it would spoil a study."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from cnnvit.data.cache import locate, look_into
from cnnvit.data.dataset import Dataset, open_dataset
from cnnvit.data.decoding import Contents
from cnnvit.data.problems import REMEDIES, Problem, small_classes
from cnnvit.data.sources.source import UNSPLIT
from cnnvit.data.survey import survey
from cnnvit.errors import counted
from cnnvit.metrics import Array, spread
from cnnvit.study.arguments import checked
from cnnvit.study.datasets import DataName
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import Reading
from cnnvit.study.values import Count, Text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CLASSES, MOST_LISTED, A_ROW = 20, 3, 8
LINE = 100


@checked
def audit_data(
    data: str | Path,
    *,
    image: Text | None = None,
    label: Text | None = None,
    group: Text | None = None,
    exclude: Text | list[Text] | tuple[Text, ...] = (),
    image_size: Count = 96,
) -> "Audit":
    """Reads your images as `load_data` would, and finds what would spoil a study of them.

    Splits that the data does not bring are those of the default recipe.

    >>> audit = cnnvit.audit_data("digits")
    >>> audit.counts.shape, list(audit.problems)
    ((10, 3), ['problem', 'item'])
    """
    keys: dict[str, Any] = {"image": image, "label": label, "group": group, "exclude": exclude}
    name, contents = look_into(locate(str(data)), image_size, Reading(**keys))
    recipe = Recipe(image_size=image_size)
    found = survey(name, contents, recipe)
    data_set = open_dataset(found.name, recipe)
    return Audit(found.name, contents, data_set, found.problems, found.families, found.conflicts)


@dataclass(frozen=True, repr=False)
class Audit:
    """It prints as `cnnvit data` does."""

    name: DataName
    contents: Contents
    data: Dataset
    _problems: list[Problem]
    families: list[list[str]]  # the names in each family of related photos, the largest first
    conflicts: list[list[str]]  # the names of each picture that has two labels

    @property
    def counts(self) -> pd.DataFrame:
        """A row for each class, and a column for each split."""
        return self.data.counts

    @cached_property
    def _places(self) -> dict[str, tuple[str, int]]:
        """Each image's split, and its place there."""
        splits = self.data.splits.items()
        return {path: (name, n) for name, split in splits for n, path in enumerate(split.paths)}

    @property
    def leaks(self) -> list[list[str]]:
        """The names of each picture that is in two splits."""
        return [list(names) for names in self.name.leaks]

    def _label(self, path: str) -> str:
        split, place = self._places[path]
        return self.data.classes[self.data[split].labels[place]]

    def _image(self, path: str) -> Array:
        split, place = self._places[path]
        return self.data[split][place].images[0]

    @property
    def problems(self) -> pd.DataFrame:
        """A row for each file, table row or class. A picture's copies each name its first."""
        rows = []
        for problem in self._problems:
            for first, *copies in problem.cases:
                items = [f"{first} ~ {copy}" for copy in copies] or [first]
                rows += [(problem.title, item) for item in items]
        return pd.DataFrame(rows, columns=["problem", "item"])

    def contact_sheet(self, classes: slice = slice(None)) -> "Figure":
        """A row of training images for each class, or for some, such as `slice(40, 80)`."""
        from cnnvit.report.pictures import image_rows

        train, rows = self.data["train"], dict[str, Any]()
        for label, (name, count) in list(enumerate(self.counts.sum(axis=1).items()))[classes]:
            own = train[train.labels == label]
            rows[f"{name} ({count:,})"] = own[spread(len(own), A_ROW)].images if own else []
        return image_rows(rows, A_ROW)

    def show_families(self, count: int = 10) -> "Figure | None":
        """A row for some families, from the largest to the smallest; None if there are none."""
        from cnnvit.report.pictures import image_rows

        rows = {}
        for place in dict.fromkeys([0, *spread(len(self.families), count)[1:]]):
            for names in self.families[place : place + 1]:
                shown = [self._image(names[n]) for n in spread(len(names), A_ROW)]
                rows[f"Family {place + 1}\n{len(names):,} images"] = shown
        return image_rows(rows, A_ROW) if rows else None

    def show_conflicts(self, pictures: slice = slice(None)) -> "Figure | None":
        """The pictures that carry two labels, or a slice of them; None if there are none."""
        from cnnvit.report.pictures import images

        shown: list[str] = []
        for names in self.conflicts[pictures]:
            by_label = {self._label(name): name for name in names}
            shown += list(by_label.values())[:2]
        if not shown:
            return None
        files = [name.rpartition("/")[2] for name in shown]
        return images(list(map(self._image, shown)), map(self._label, shown), files, A_ROW // 2)

    def as_json(self) -> dict[str, Any]:
        contents, counts, sizes = self.contents, self.counts, self.counts.sum(axis=1)
        skipped = {reason: len(names) for reason, names in contents.skipped.items()}
        return {
            "name": self.name.name,
            "digest": contents.digest,
            "classes": contents.classes,
            "counts": {name: len(split) for name, split in self.data.splits.items()},
            "class_counts": counts.to_dict("index"),
            "imbalance": float(sizes.max() / sizes[sizes > 0].min()),
            "skipped": sum(skipped.values()),
            "skipped_by_reason": skipped,
            "skipped_files": contents.skipped,
            "broken": contents.broken,
            "leaks": self.leaks,
            "conflicts": self.conflicts,
            "single_image_classes": list(sizes.index[sizes == 1]),
            "small_classes": small_classes(counts),
            "family_count": len(self.families),
            "families": self.families,
            "test_with_relative": len(self.data.with_relative()),
            "mirror_changes_label": self.name.mirror_changes_label,
            "notes": [*contents.told, *contents.stops, *contents.doubts],
            "doubts": list(self.name.doubts),
        }

    def _lines(self) -> Iterator[str]:
        found = self.as_json()
        counts = ", ".join(f"{count:,} {split}" for split, count in found["counts"].items())
        classes = f"{len(found['classes']):,} classes"
        yield f"{self.name.name}: {classes}; {counts} images; digest {found['digest'][:12]}"
        yield from self.name.notes
        if self.data["test"].file.stem == UNSPLIT:
            yield "The data gives no splits, so cnnvit made them."
        yield f"\n{self.counts.to_string(max_rows=MOST_CLASSES, min_rows=MOST_CLASSES // 2)}\n"
        imbalance = round(found["imbalance"], 1)
        if imbalance > 1:
            yield f"The largest class has {imbalance} times the images of the smallest."
        quiet = {r: n for r, n in found["skipped_by_reason"].items() if r not in REMEDIES}
        if quiet:
            yield f"Skipped: {', '.join(f'{reason} ({n:,})' for reason, n in quiet.items())}."
        yield from self._family_lines()
        for doubt in self.name.doubts:
            yield textwrap.fill(
                doubt, LINE, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
            )
        if not self.name.doubts:
            yield "No problem was found."

    def _family_lines(self) -> Iterator[str]:
        if self.families:
            images = sum(map(len, self.families))
            yield (
                f"Families of related photos: {len(self.families):,}, with {images:,} images. "
                "No split that cnnvit makes parts a family."
            )
        for names in self.name.family_examples[:MOST_LISTED]:
            yield f"  {names[0]} ~ {names[-1]}"
        if self.data.with_relative():
            related = counted(len(self.data.with_relative()), "test image")
            yield f"With a relative in training: {related}. A report scores the others too."

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython's hook. In a notebook, the advice names parameters in place of flags."""
        flag = r"--(image|label|group|exclude)\b"
        text = re.sub(flag + r"\s+('[^']*'|[^\s,]+?)(?=[.,;]?(\s|$))", _assignment, repr(self))
        printer.text(re.sub(flag, r"the parameter \1", text))


def _assignment(match: re.Match[str]) -> str:
    return f"{match[1]}={match[2].strip(chr(39))!r}"

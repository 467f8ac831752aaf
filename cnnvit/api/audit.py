"""`cnnvit data`: what a data set holds, and what in it would spoil a study."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from cnnvit.data.cache import locate, look_into
from cnnvit.data.dataset import FEWEST_SCORED, Dataset, open_dataset
from cnnvit.data.decoding import Contents
from cnnvit.data.sources import source
from cnnvit.metrics import spread
from cnnvit.study.arguments import checked
from cnnvit.study.datasets import DataName
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import Reading
from cnnvit.study.values import Count, Text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CLASSES, MOST_LISTED, MOST_DRAWN, A_CLASS = 20, 3, 40, 8
BROKEN, LEAKS, CONFLICTS = "broken images", "pictures in two splits", "pictures in two classes"
SMALL = "classes too small to score"
REMEDIES = {
    BROKEN: "Replace or remove them, or write 'skip_broken: true' in the study.",
    LEAKS: "They flatter the scores. Keep each picture's copies in one split.",
    CONFLICTS: "One label of each is wrong. Remove that copy.",
    SMALL: f"Each needs {FEWEST_SCORED} test images. Add images, or use --exclude.",
    source.COMPANIONS: "They are left out.",
    source.NO_FILE: "They are left out. Add the files if you have them.",
    source.NO_ROW: "They are left out. Add rows to use them.",
    source.NO_CLASS: "They are left out. Label them to use them.",
    source.SEVERAL: "They are left out. Give each one label to use it.",
}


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
    return Audit(name, contents, open_dataset(name, Recipe(image_size=image_size)))


@dataclass(frozen=True, repr=False)
class Audit:
    """It prints as `cnnvit data` does."""

    name: DataName
    contents: Contents
    data: Dataset

    @property
    def counts(self) -> pd.DataFrame:
        """A row for each class, and a column for each split."""
        return self.data.counts

    @cached_property
    def _places(self) -> dict[str, tuple[str, int]]:
        """Each image's split, and its place there."""
        splits = self.data.splits.items()
        return {path: (name, n) for name, split in splits for n, path in enumerate(split.paths)}

    @cached_property
    def leaks(self) -> list[list[str]]:
        copies = self.contents.copies
        return [names for names in copies if len({self._places[n][0] for n in names}) > 1]

    def _label(self, path: str) -> str:
        split, place = self._places[path]
        return self.data.classes[self.data[split].labels[place]]

    @cached_property
    def _found(self) -> dict[str, list[list[str]]]:
        """By problem. An entry has several items if it is a picture's copies."""
        contents, totals = self.contents, self.counts.sum(axis=1)
        found = {
            BROKEN: [[f"{name}: {why}"] for name, why in contents.broken.items()],
            LEAKS: self.leaks,
            CONFLICTS: [
                [n if self._label(n) in n.split("/") else f"{n} ({self._label(n)})" for n in names]
                for names in contents.conflicts
            ],
            SMALL: [[f"{name} ({totals[name]})"] for name in self.data.small_classes],
            **{reason: [[n] for n in names] for reason, names in contents.skipped.items()},
        }
        return {problem: found[problem] for problem in REMEDIES if found.get(problem)}

    @property
    def problems(self) -> pd.DataFrame:
        """A row for each file, table row or class. A picture's copies each name its first."""
        rows = [
            (problem, f"{first} ~ {item}" if others else first)
            for problem, entries in self._found.items()
            for first, *others in entries
            for item in others or [first]
        ]
        return pd.DataFrame(rows, columns=["problem", "item"])

    def contact_sheet(self) -> "Figure":
        """A row of training images for each of the first 40 classes."""
        from cnnvit.report.figures.pictures import picture_rows

        train, rows = self.data["train"], dict[str, Any]()
        for label, (name, count) in enumerate(self.counts.sum(axis=1)[:MOST_DRAWN].items()):
            own = train[train.labels == label]
            rows[f"{name} ({count:,})"] = own[spread(len(own), A_CLASS)].images if own else []
        return picture_rows(rows, A_CLASS)

    def show_conflicts(self) -> "Figure | None":
        """The pictures that carry two labels, or None if there are none."""
        from cnnvit.report.figures.pictures import captioned

        pairs = [{self._label(n): n for n in names} for names in self.contents.conflicts]
        shown = [each for own in pairs[: MOST_DRAWN // 2] for each in list(own.items())[:2]]
        images = [self.data[s][n].images[0] for s, n in (self._places[path] for _, path in shown)]
        labels, files = ([each[place] for each in shown] for place in (0, 1))
        return (
            captioned(images, labels, [f.rpartition("/")[2] for f in files], 4) if shown else None
        )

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
            "conflicts": contents.conflicts,
            "single_image_classes": list(sizes.index[sizes == 1]),
            "small_classes": self.data.small_classes,
            "notes": [*contents.told, *contents.doubts],
        }

    def _lines(self) -> Iterator[str]:
        found = self.as_json()
        counts = ", ".join(f"{count:,} {split}" for split, count in found["counts"].items())
        classes = f"{len(found['classes']):,} classes"
        yield f"{self.name.name}: {classes}; {counts} images; digest {found['digest'][:12]}"
        yield from self.contents.told
        if self.data["test"].file.stem == source.UNSPLIT:
            yield "The data gives no splits, so cnnvit made them."
        yield f"\n{self.counts.to_string(max_rows=MOST_CLASSES, min_rows=MOST_CLASSES // 2)}\n"
        if (ratio := round(found["imbalance"], 1)) > 1:
            yield f"The largest class has {ratio} times the images of the smallest."
        quiet = {r: n for r, n in found["skipped_by_reason"].items() if r not in REMEDIES}
        if quiet:
            yield f"Skipped: {', '.join(f'{reason} ({n:,})' for reason, n in quiet.items())}."
        yield from (textwrap.fill(doubt, 100) for doubt in self.contents.doubts)
        for problem, entries in self._found.items():
            yield f"{problem.capitalize()} ({len(entries):,}). {REMEDIES[problem]}"
            if problem == SMALL:
                entries = [[textwrap.shorten(", ".join(name for (name,) in entries), 200)]]
            for items in entries[: MOST_LISTED if problem in (BROKEN, LEAKS, CONFLICTS) else 1]:
                # Both ends of a long family: its names are sorted, so those lie in other folders.
                more = [f"{len(items) - 2:,} more"] * (len(items) > 2)
                yield f"  {' ~ '.join([items[0], *more, *items[1:][-1:]])}"
        if not (self._found or self.contents.doubts):
            yield "No problem was found."

    def __repr__(self) -> str:
        return "\n".join(self._lines())

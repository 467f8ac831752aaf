"""What would spoil a study. The audit, a run and its report all tell this one list."""

from typing import NamedTuple

import pandas as pd

from cnnvit.data.decoding import Contents
from cnnvit.data.sources import source

FEWEST_SCORED = 5  # test images: with fewer, one mistake moves a recall by over 20 points
BROKEN, LEAKS, CONFLICTS = "broken images", "pictures in two splits", "pictures in two classes"
SINGLE, SMALL = "classes of one image", "classes too small to score"
CROWDED, RELATED = "classes of look-alikes", "test images with a relative in training"
REMEDIES = {
    BROKEN: "Replace or remove them. With --skip-broken, a run goes on without them.",
    LEAKS: "They flatter the scores. Keep each picture's copies in one split.",
    RELATED: "They may flatter the scores. Keep each subject's photos in one split.",
    CONFLICTS: "Their pixels are identical, so one label of each is wrong. Remove that copy.",
    CROWDED: (
        "Most of their images are related, and some had to be parted to fill every split. If they "
        "show only a few subjects, the scores are flattered: add photos of other subjects."
    ),
    SINGLE: "They are trained on, but cannot be scored. Add images, or use --exclude.",
    SMALL: f"Each needs {FEWEST_SCORED} test images. Add images, or use --exclude.",
    source.COMPANIONS: "They are left out.",
    source.NO_FILE: "They are left out. Add the files if you have them.",
    source.NO_ROW: "They are left out. Add rows to use them.",
    source.NO_CLASS: "They are left out. Label them to use them.",
    source.SEVERAL: "They are left out. Give each one label to use it.",
}
MOST_NAMED = {BROKEN: 3, LEAKS: 3, CONFLICTS: 3, CROWDED: 8, SINGLE: 8, SMALL: 8}


class Problem(NamedTuple):
    title: str
    cases: list[list[str]]  # A case has several names if it is one picture's copies.

    def __str__(self) -> str:
        named = [_ends(names) for names in self.cases[: MOST_NAMED.get(self.title, 1)]]
        if len(named) < len(self.cases):
            named.append("and others")
        heading = f"{self.title.capitalize()} ({len(self.cases):,})"
        return f"{heading}: {'; '.join(named)}. {REMEDIES[self.title]}"


def _ends(names: list[str]) -> str:
    """The names are sorted, so the first and the last lie in different folders."""
    if len(names) > 2:
        names = [names[0], f"{len(names) - 2:,} more", names[-1]]
    return " ~ ".join(names)


def small_classes(counts: pd.DataFrame) -> list[str]:
    """`counts` has a row for each class, and a column for each split."""
    small = (counts["test"] < FEWEST_SCORED) | (counts == 0).any(axis=1)
    return list(counts.index[small & counts.any(axis=1)])


def list_problems(
    contents: Contents, counts: pd.DataFrame, found: dict[str, list[list[str]]]
) -> list[Problem]:
    """Those in `found`, and those that the reading and the counts show."""
    sizes = counts.sum(axis=1)
    small = [name for name in small_classes(counts) if sizes[name] > 1]
    cases = {
        BROKEN: [[f"{name}: {why}"] for name, why in contents.broken.items()],
        SINGLE: [[name] for name in sizes.index[sizes == 1]],
        SMALL: [[f"{name} ({sizes[name]})"] for name in small],
        **{reason: [[name] for name in names] for reason, names in contents.skipped.items()},
        **found,
    }
    return [Problem(title, cases[title]) for title in REMEDIES if cases.get(title)]

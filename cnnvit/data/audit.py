"""`cnnvit data`: what a data set holds, and what in it would spoil a study."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from cnnvit.data.cache import look_into
from cnnvit.data.dataset import open_dataset
from cnnvit.study.recipe import Recipe

MOST_LISTED = 10


def audit(path: Path) -> dict[str, Any]:
    """Splits that the data does not bring are those of the default recipe."""
    recipe = Recipe()
    data, contents = look_into(path, recipe.image_size)
    splits = open_dataset(contents.digest, recipe).splits
    images = pd.DataFrame(
        [
            (contents.names[split.file.stem][row], name, label)
            for name, split in splits.items()
            for row, label in zip(split.rows, split.labels, strict=True)
        ],
        columns=["name", "split", "label"],
    )
    side = dict(zip(images["name"], images["split"], strict=True))
    counts = pd.crosstab(images["label"], images["split"]).reindex(
        index=range(len(contents.classes)), columns=list(splits), fill_value=0
    )
    counts.index = pd.Index(contents.classes)
    sizes = counts.sum(axis=1)
    return {
        "name": data.name,
        "digest": contents.digest,
        "classes": contents.classes,
        "counts": {name: len(split) for name, split in splits.items()},
        "class_counts": dict(zip(counts.index, counts.to_dict("records"), strict=True)),
        "imbalance": float(sizes.max() / sizes[sizes > 0].min()),
        "skipped": sum(contents.skipped.values()),
        "skipped_by_reason": contents.skipped,
        "broken": contents.broken,
        "leaks": [names for names in contents.copies if len(set(map(side.get, names))) > 1],
        "conflicts": contents.conflicts,
        "single_image_classes": list(sizes.index[sizes == 1]),
    }


def _family(names: list[str]) -> str:
    """Both ends of a long one: the names are sorted, so those lie in different folders."""
    if len(names) > MOST_LISTED:
        names = [*names[:2], f"{len(names) - 4:,} more", *names[-2:]]
    return " ~ ".join(names)


def describe(found: dict[str, Any]) -> Iterator[str]:
    table = pd.DataFrame.from_dict(found["class_counts"], orient="index")
    counts = ", ".join(f"{count:,} {split}" for split, count in found["counts"].items())
    yield f"{found['name']}: {len(table)} classes; {counts} images; digest {found['digest'][:12]}\n"
    yield table.to_string(max_rows=3 * MOST_LISTED)
    yield f"\nThe largest class has {found['imbalance']:.1f} times the images of the smallest."
    for reason, count in found["skipped_by_reason"].items():
        yield f"Skipped, as {reason}: {count:,}"
    lacking = table.index[(table == 0).any(axis=1)]
    problems = {
        "Broken images": [f"{name}: {why}" for name, why in found["broken"].items()],
        "Leaks: the same or nearly the same image in two splits": map(_family, found["leaks"]),
        "Conflicts: the same or nearly the same image in two classes": map(
            _family, found["conflicts"]
        ),
        "Classes with one image": found["single_image_classes"],
        "Classes missing from a split": lacking,
    }
    for title, each in problems.items():
        lines = list(each)
        yield f"{title}: {len(lines) or 'none'}"
        shown = len(lines) if title == "Broken images" else MOST_LISTED
        yield from (f"  {line}" for line in lines[:shown])
        if len(lines) > shown:
            yield f"  and {len(lines) - shown:,} more; --json has them all"

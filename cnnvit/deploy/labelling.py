"""Labels files and folders, and prints the answers. `cnnvit predict` and exports share this."""

import csv
import json
import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

from cnnvit.data.pixels import SUFFIXES, Array, is_litter
from cnnvit.decision import STATUSES
from cnnvit.deploy.classifier import Classifier
from cnnvit.heatmaps import heatmap, overlay

READERS = min(8, os.cpu_count() or 1)  # each may hold a whole photo
CSV_COLUMNS = ("path", "label", "confidence", "status")
# Text that a spreadsheet would run as a formula, or turn into a date or a time.
NOT_TEXT = re.compile(r"[=+\-@\t\r']|\d+([-/:]\d+)+$")


def predict(
    folder: Path,
    paths: Sequence[Path],
    as_json: bool = False,
    as_csv: bool = False,
    heatmaps: Path | None = None,
) -> int:
    """Prints the answers, and returns the exit status: 1 if a file could not be read."""
    if as_json and as_csv:
        raise SystemExit("Give --json or --csv, but not both.")
    try:
        classifier = Classifier(folder)
        if heatmaps and heatmaps.is_file():
            raise ValueError(f"{heatmaps} is a file. Give --heatmaps a folder.")
        if heatmaps:
            heatmaps.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    # An export of format 1 has no statuses, and prints only what its own script does.
    has_statuses = classifier.about["format"] > 1
    width = max(map(len, ["label", *classifier.classes]))
    is_table = not (as_json or as_csv)

    def print_line(label: str, confidence: str, status: str, path: object) -> None:
        middle = f"{confidence:>10}  {status:10}" if has_statuses else f"{confidence:>10}"
        print(f"{label:{width}}  {middle}  {path}")

    if is_table:
        print_line("label", "confidence", "status", "path")
    files = list(_image_files(paths))
    drawn: set[str] = set()
    rows = []
    for path, inputs in _read_ahead(classifier, files):
        row = {"path": str(path)} | classifier.answer(inputs)
        if heatmaps:
            target = heatmaps / _heatmap_name(path, drawn)
            evidence = heatmap(classifier.logits, inputs, classifier.classes.index(row["label"]))
            overlay(classifier.open(path), evidence).save(target, quality=90)
            row["heatmap"] = str(target)
        if is_table:
            print_line(row["label"], f"{row['confidence']:.3f}", row["status"], path)
        if as_json and not has_statuses:
            del row["probabilities"], row["status"]
        rows.append(row)
    if as_json:
        print(json.dumps(rows, indent=1))
    if as_csv:
        sys.stdout.buffer.write(_review_table(rows))
    return 0 if len(rows) == len(files) else 1


def _image_files(paths: Sequence[Path]) -> Iterator[Path]:
    """Each file, and the images in each folder. A folder without any is yielded itself."""
    for path in paths:
        inside = []
        for folder, _, names in os.walk(path, followlinks=True):
            for name in names:
                file = Path(folder, name)
                if name.lower().endswith(SUFFIXES) and not is_litter(file.relative_to(path).parts):
                    inside.append(file)
        yield from sorted(inside) or [path]


def _read_ahead(classifier: Classifier, files: list[Path]) -> Iterator[tuple[Path, Array]]:
    """Decodes a few images ahead of the model. One that cannot be read is named on stderr."""

    def read(path: Path) -> Array:
        if path.is_dir():
            raise ValueError(f"{path}: there is no image in this folder")
        return classifier.shrink(classifier.open(path))

    readers = ThreadPoolExecutor(READERS)
    readings = ((path, readers.submit(read, path)) for path in files)
    ahead = deque(islice(readings, 4 * READERS))
    while ahead:
        path, reading = ahead.popleft()
        ahead.extend(islice(readings, 1))
        try:
            inputs = reading.result()
        except OSError as error:
            print(f"{path}: {error.strerror}", file=sys.stderr)
        except ValueError as error:
            print(error, file=sys.stderr)
        else:
            yield path, inputs


def _heatmap_name(photo: Path, taken: set[str]) -> str:
    """Photos in different folders may have one name, so later ones are numbered."""
    name = f"{photo.stem}-heatmap.jpg"
    number = 1
    while name.casefold() in taken:
        number += 1
        name = f"{photo.stem}-heatmap-{number}.jpg"
    taken.add(name.casefold())
    return name


def _review_table(rows: list[dict[str, Any]]) -> bytes:
    """A CSV file for a spreadsheet, with the images that most need a person first."""
    text = StringIO()
    writer = csv.writer(text)
    writer.writerow(CSV_COLUMNS)
    for row in sorted(rows, key=lambda row: (STATUSES.index(row["status"]), row["confidence"])):
        path, label = _as_text(row["path"]), _as_text(row["label"])
        writer.writerow([path, label, f"{row['confidence']:.3f}", row["status"]])
    # Excel takes a file for UTF-8 only if it starts with a byte order mark.
    encoding = "ascii" if text.getvalue().isascii() else "utf-8-sig"
    return text.getvalue().encode(encoding, "backslashreplace")


def _as_text(cell: str) -> str:
    return f"'{cell}" if NOT_TEXT.match(cell) else cell

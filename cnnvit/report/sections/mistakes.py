"""For someone's own images: which classes are confused, and which files were answered wrongly.

All of it is of the one run that `cnnvit export` would take.
"""

from collections.abc import Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from cnnvit.analysis.evidence import Evidence
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.intervals import share_interval
from cnnvit.errors import Refusal, counted
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.confusion import confusion_matrix
from cnnvit.report.figures.pictures import captioned
from cnnvit.study.datasets import NAMES, PUBLISHED

if TYPE_CHECKING:
    from cnnvit.data.dataset import Split

MOST_CLASSES, MOST_PICTURES = 25, 18


def is_own(evidence: Evidence) -> bool:
    return evidence.dataset.name not in NAMES and evidence.dataset.digest not in PUBLISHED


def _answers(findings: Findings) -> tuple[str, pd.DataFrame]:
    """The run's name, and a row for each test image."""
    evidence = findings.evidence
    run = evidence.best_run(findings.verdict.arch or str(findings.figures["balanced"].idxmax()))
    own = run.scores["temperature", "test", "clean"]
    rows = pd.DataFrame({name: own[name] for name in ("prediction", "confidence", "correct")})
    title = evidence.label(run.job.arch) + f" with seed {run.job.seed}" * (
        len(evidence.study.seeds) > 1
    )
    return title, rows.assign(label=evidence.labels["test", "clean"])


def confusion(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    if not is_own(evidence):
        return
    (title, rows), names, groups = _answers(findings), evidence.data.classes, evidence.groups()
    matrix = pd.crosstab(rows["label"], rows["prediction"])
    matrix = matrix.reindex(index=range(len(names)), columns=range(len(names)), fill_value=0)
    wrong = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * np.diag(matrix)
    matrix = matrix.set_axis(pd.Index(names, name="True class")).set_axis(names, axis=1)
    drawn = sorted(wrong.nlargest(MOST_CLASSES).index)
    yield Prose("Which classes are mistaken for which?", "question")
    caption = f"{title} on {len(rows):,} test images. Shades are shares of a row."
    if len(drawn) < len(names):
        caption += f" These are the {len(drawn)} classes with most mistakes; the table has all."
    yield Plot("confusion", caption, lambda: confusion_matrix(matrix, drawn))
    yield Table("confusion", "", matrix, shown=False)

    table = []
    for number, name in enumerate(names):
        row = {"Class": name, "Right": int(matrix.iat[number, number])}
        for measure, count, column in (
            ("Recall", "Images", "label"),
            ("Precision", "Answers", "prediction"),
        ):
            own = (rows[column] == number).to_numpy()
            hits = rows["correct"].to_numpy()[own]
            low, high = share_interval(hits, None if groups is None else groups[own])
            row |= {count: len(hits), f"{measure} (%)": 100 * hits.mean() if len(hits) else np.nan}
            row |= {f"{measure} low": 100 * low, f"{measure} high": 100 * high}
        table.append(row)
    caption = (
        "Recall is the share of a class's images that are right, and precision the share of the "
        "answers with its name that are. Low and high bound Wilson's 95% intervals"
        f"{', widened for the groups' * (groups is not None)}."
    )
    if len(names) > 2 * MOST_CLASSES:
        caption += f" These are the {2 * MOST_CLASSES} worst, and the CSV file has them all."
    worst_first = pd.DataFrame(table).sort_values("Recall (%)", kind="stable")
    yield Table("recall", caption, worst_first, ".1f", most_rows=2 * MOST_CLASSES)


def held_images(evidence: Evidence) -> "Split":
    """No other part of a report reads images, or should wait for what does."""
    from cnnvit.data.dataset import is_cached, open_dataset

    dataset, recipe = evidence.dataset, evidence.study.recipe
    if not is_cached(dataset.digest, recipe):
        raise Refusal(f"The images of {dataset.name} are not on this machine, so none is shown.")
    if (today := open_dataset(dataset, recipe)).split_digest != evidence.data.split_digest:
        raise Refusal("These runs held out other images than today's split does, so none is shown.")
    return today["test"]


def mistakes_table(findings: Findings) -> pd.DataFrame:
    """Indexed by each image's place among the test images."""
    evidence, rows = findings.evidence, _answers(findings)[1]
    names = np.array(evidence.data.classes, object)
    rows = rows.assign(file=held_images(evidence).paths)[~rows["correct"]]
    rows = rows.assign(label=names[rows["label"]], prediction=names[rows["prediction"]])
    rows = rows[["file", "label", "prediction", "confidence"]].astype({"confidence": float})
    return rows.sort_values("confidence", ascending=False, kind="stable").round(4)


def mistakes(findings: Findings) -> Iterator[Block]:
    evidence, title = findings.evidence, _answers(findings)[0]
    table, images = mistakes_table(findings), held_images(evidence)
    yield Prose(
        f"{title} gets {len(table):,} of {counted(len(images), 'test image')} wrong, and "
        "mistakes.csv lists them. Where it is sure, the label may be what is wrong. Mend labels "
        "only if you check the right answers too, or the score will be flattered."
    )
    worst = table.head(MOST_PICTURES)
    notes = [
        f"{r.prediction}? {r.confidence:.0%}\n{PurePath(r.file).name}" for r in worst.itertuples()
    ]
    if notes:
        caption = "Its surest mistakes: the label above, and its answer and the file below."
        shown = images[worst.index]
        yield Plot("mistakes", caption, lambda: captioned(shown.images, worst["label"], notes))
    yield Table("mistakes", "", table, shown=False)

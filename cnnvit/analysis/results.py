"""results.csv and timing.csv: every run's figures, one to a row."""

from pathlib import Path

import numpy as np
import pandas as pd

from cnnvit import metrics, places
from cnnvit.analysis.runs import StudyRuns
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.records.formats import TimingRecord
from cnnvit.study.arguments import checked

COLUMNS = ["arch", "dataset", "seed", "variant", "split", "condition", "metric", "value"]
TEXT_COLUMNS = [column for column in COLUMNS if column not in ("seed", "value")]
TIMING_COLUMNS = ("p50_ms", "p95_ms", "images_per_second", "file_mib", "memory_mib")
FORMULA_START = r"^(?=[=+\-@\t\r'])"


def summarise(columns: dict[str, Array], labels: Array, classes: int) -> dict[str, float]:
    correct = columns["correct"]
    figures: dict[str, float | None] = {"top1": correct.mean()}
    figures["balanced_top1"] = metrics.balanced_top1(labels, correct)
    if "prediction" in columns:
        confidence = columns["confidence"]
        figures |= {
            "macro_f1": metrics.macro_f1(labels, columns["prediction"]),
            "ece": metrics.ece(confidence, correct),
            "ece_equal_mass": metrics.ece(confidence, correct, metrics.mass_bins(confidence)),
            "classes_at_zero": (metrics.class_accuracy(labels, correct, classes) == 0).sum(),
        }
    if "rank" in columns:
        figures["top5"] = metrics.top_k(columns["rank"], 5, classes)
        figures |= {name: columns[name].mean(dtype=np.float64) for name in ("nll", "brier")}
    return {name: float(value) for name, value in figures.items() if value is not None}


def results_table(runs: StudyRuns) -> pd.DataFrame:
    rows = []
    for arch, records in runs.records.items():
        names = [(arch, runs.dataset.name, record.job.seed) for record in records]
        for run, record in zip(names, records, strict=True):
            for key, columns in record.scores.items():
                figures = summarise(columns, runs.labels[key[1:]], runs.dataset.classes)
                rows += [(*run, *key, *figure) for figure in figures.items()]
        for split in filter(runs.corruptions, ("validation", "test")):
            means = runs.corruption_scores(arch, split).mean(axis=1)
            for run, mean in zip(names, means, strict=True):
                rows.append((*run, "base", split, "corruptions", "top1", mean))
    return pd.DataFrame(rows, columns=COLUMNS)


def timing_figures(timing: TimingRecord) -> dict[str, float]:
    """NaN for what was not measured."""
    rest = np.array([timing.images_per_second, timing.file_bytes, timing.memory_mib], float)
    figures = *np.percentile(timing.samples_ms, [50, 95]), *rest / [1, 2**20, 1]
    return dict(zip(TIMING_COLUMNS, figures, strict=True))


def timing_table(runs: StudyRuns) -> pd.DataFrame:
    rows = [
        (
            *(arch, runs.dataset.name, record.job.seed),
            *(str(timing.hardware), timing.runtime, timing.precision, timing.settings.threads),
            *timing_figures(timing).values(),
        )
        for occasion in runs.timings
        for arch, timings in occasion.items()
        for record, timing in zip(runs.records[arch], timings, strict=True)
    ]
    setting = ["hardware", "runtime", "precision", "threads"]
    return pd.DataFrame(rows, columns=[*COLUMNS[:3], *setting, *TIMING_COLUMNS])


def write_csv(table: pd.DataFrame, path: Path, for_excel: bool = False) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    safe = table.replace(FORMULA_START, "'", regex=True)
    safe.columns = table.columns.str.replace(FORMULA_START, "'", regex=True)
    text = safe.to_csv(index=False, float_format="%.10g", lineterminator="\n")
    needs_mark = for_excel and not text.isascii()  # without one, Excel garbles accents
    path.write_bytes(text.encode("utf-8-sig" if needs_mark else "utf-8"))


@checked
def load_results(study: str | Path) -> pd.DataFrame:
    """results.csv of the study's newest report, local or published; or of a report's folder.

    >>> list(cnnvit.load_results("paper"))
    ['arch', 'dataset', 'seed', 'variant', 'split', 'condition', 'metric', 'value']
    """
    name = Path(study).stem if str(study).endswith((".yaml", ".yml")) else str(study)
    folders = [places.local_report(name), *(root / "reports" / name for root in places.roots())]
    files = [folder / "results.csv" for folder in (*folders, places.in_project(study))]
    if not (found := [file for file in files if file.is_file()]):
        raise Refusal(f"There is no report of {name} yet: `cnnvit run` it first.")
    newest = max(found, key=lambda file: file.stat().st_mtime)
    table = pd.read_csv(newest, dtype=dict.fromkeys(TEXT_COLUMNS, str), keep_default_na=False)
    return table.replace("^'", "", regex=True)

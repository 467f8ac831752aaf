"""What would improve a model: labels that may be wrong, more images, and fewer classes."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from cnnvit import metrics
from cnnvit.analysis.intervals import share_interval
from cnnvit.analysis.runs import ScoredRun, StudyRuns
from cnnvit.metrics import Array

DISPUTED_ODDS = 10  # how much likelier than an image's label another class must be
FLAT = 0.005  # a gain in accuracy that is not worth twice the images
USUAL_EXPONENT, EXPONENT_SPREAD = 0.15, 0.15  # of the images, by which errors fall
CROSSED = 0.25  # of two classes' images. If more get the other's name, nothing separates them.


def cross_validated_run(runs: StudyRuns) -> ScoredRun | None:
    """The most accurate frozen model's run, if any has stored its cross-validation."""
    best, best_accuracy = None, -1.0
    for run in runs.all_records:
        if run.folds is None:
            continue
        is_right = run.folds.logits.argmax(axis=1) == run.folds.labels
        accuracy = metrics.balanced_top1(run.folds.labels, is_right)
        if accuracy > best_accuracy:
            best, best_accuracy = run, accuracy
    return best


def held_out_table(runs: StudyRuns, run: ScoredRun) -> pd.DataFrame:
    """Each image's answer from a model that did not learn from it, least likely label first.

    Training images have such an answer only if the run has stored its cross-validation.
    """
    tables = {}
    if run.folds is not None:
        count = runs.data.counts["train"]
        tables["train"] = _from_logits(run, run.folds.logits[:count], run.folds.labels[:count])
    for split in ("validation", "test"):
        labels = runs.labels[split, "clean"]
        if ("base", split) in run.logits:
            tables[split] = _from_logits(run, run.logits["base", split], labels)
        else:
            tables[split] = _from_scores(run.scores["temperature", split, "clean"], labels)
    table = pd.concat(tables, names=["split", "image"]).reset_index()
    return table.sort_values("label_probability", kind="stable", ignore_index=True)


def _from_logits(run: ScoredRun, logits: Array, labels: Array) -> pd.DataFrame:
    """As in an export, the answer and its confidence take the classes as equally common.

    The label's probability does not, since a rare class's name is the likelier to be a slip.
    """
    scaled = logits / run.temperatures["base"]
    table = _from_scores(metrics.per_image(scaled, labels), labels)
    log_probabilities = metrics.log_softmax(scaled, run.completion.log_prior)
    table["label_probability"] = np.exp(log_probabilities[np.arange(len(labels)), labels])
    return table


def _from_scores(scores: dict[str, Array], labels: Array) -> pd.DataFrame:
    table = pd.DataFrame({"label": labels, "prediction": scores["prediction"]})
    table["confidence"] = scores["confidence"].astype(float)
    table["label_probability"] = np.exp(-scores["nll"].astype(float))
    table["disputed"] = table["confidence"] > DISPUTED_ODDS * table["label_probability"]
    return table


def needs_table(held_out: pd.DataFrame) -> pd.DataFrame:
    """The classes that are missed more often than the rest, the neediest first.

    Errors fall as a power of the images, so one more image gains a class's recall the most where
    its share of errors over its number of images is highest. More images would not help two classes
    that nothing separates.
    """
    is_missed = held_out["label"] != held_out["prediction"]
    table = is_missed.groupby(held_out["label"]).agg(images="size", missed="mean")
    table = table[table["missed"] > is_missed.mean()]
    pair = inseparable_pair(held_out)
    if pair:
        table = table.drop(index=[pair.first, pair.second], errors="ignore")
    need = table["missed"] / table["images"]
    return table.loc[need.sort_values(ascending=False, kind="stable").index]


class Pair(NamedTuple):
    first: int
    second: int
    crossed: float  # the share of their images that get the other's name


def inseparable_pair(held_out: pd.DataFrame) -> Pair | None:
    """The two classes that are most often taken for each other, if that is surely very often.

    A rare class that is taken for a common one needs images instead, so both directions count.
    """
    labels, answers = held_out["label"], held_out["prediction"]
    shares = answers.groupby(labels).value_counts(normalize=True)
    pairs = []
    for first, second in shares[shares >= CROSSED].index:
        if first >= second or shares.get((second, first), 0) < CROSSED:
            continue
        crossed = pd.concat(
            [answers[labels == first] == second, answers[labels == second] == first]
        )
        low, _ = share_interval(crossed)
        if low >= CROSSED:
            pairs.append(Pair(first, second, crossed.mean()))
    return max(pairs, key=lambda pair: pair.crossed, default=None)


class Forecast(NamedTuple):
    """What twice as many images would add to top-1 accuracy, and the range of that."""

    gain: float
    low: float
    high: float

    @property
    def is_flat(self) -> bool:
        return self.gain < FLAT


def curve_points(curve: pd.DataFrame) -> pd.DataFrame:
    """A stored learning curve -> a row for each size: the `images` that a head learnt from, and
    its `accuracy` on all the images that were `asked`."""
    totals = curve.groupby("share")[["taught", "asked", "right"]].sum()
    points = {
        "images": totals["taught"] / curve["fold"].nunique(),
        "accuracy": totals["right"] / totals["asked"],
        "asked": totals["asked"],
    }
    return pd.DataFrame(points).drop_duplicates("images", keep="last").reset_index(drop=True)


def forecast(curve: pd.DataFrame) -> Forecast | None:
    """Errors are taken to fall as a power of the images. None if the curve has a single point."""
    points = curve_points(curve)
    if len(points) < 2:
        return None
    asked = points["asked"].iloc[-1]
    errors = 1 - points["accuracy"].to_numpy()
    errors = errors.clip(0.5 / asked, 1 - 0.5 / asked)  # so that each has a logarithm
    error, log_images = errors[-1], np.log(points["images"].to_numpy())
    measured = -np.polyfit(log_images, np.log(errors), 1)[0]

    # A few mistakes give no reliable exponent, so it is drawn towards the usual one.
    variance = (1 - errors.mean()) / (errors.mean() * asked) / (len(points) * log_images.var())
    trust = EXPONENT_SPREAD**2 / (EXPONENT_SPREAD**2 + variance)
    exponent = max(0, trust * measured + (1 - trust) * USUAL_EXPONENT)
    gain = error * (1 - 2**-exponent)

    # The law may be off by half the gain, and it matters which images happen to be added.
    reach = gain / 2 + _standard_error(curve, error, asked)
    return Forecast(float(gain), float(max(0, gain - reach)), float(min(error, gain + reach)))


def _standard_error(curve: pd.DataFrame, error: float, asked: int) -> float:
    """Of the last point. Related images make its folds differ more than single ones would."""
    folds = curve[curve["share"] == curve["share"].max()].groupby("fold")[["right", "asked"]].sum()
    between_folds = (folds["right"] / folds["asked"]).sem()
    return float(np.fmax(between_folds, np.sqrt(error * (1 - error) / asked)))

"""What to expect of the chosen model, and every reason to doubt the figures."""

from collections.abc import Iterator

import numpy as np

from cnnvit import metrics
from cnnvit.analysis.choice import MOST_GIVEN_UP, Choice
from cnnvit.analysis.criteria import sample
from cnnvit.analysis.inspection import inspection
from cnnvit.analysis.intervals import mean_interval, share_interval
from cnnvit.analysis.runs import StudyRuns
from cnnvit.errors import counted
from cnnvit.report.display import listing
from cnnvit.study.datasets import TITLES
from cnnvit.study.values import LIBRARIES

BETTER = {
    "clean": "on clean images",
    "balanced": "when every class counts alike",
    "noise": "under noise",
    "corruption": "on average under corruptions",
    "ece": "in calibration",
    "scaled_ece": "in calibration",
    "latency_ms": "in speed",
}


def _shipped(runs: StudyRuns, arch: str) -> str:
    """A model that meets the limits only as int8 is described by that file."""
    return runs.variant(arch) if runs.study.models[arch].int8 else "base"


def shipped_correct(runs: StudyRuns, arch: str) -> metrics.Array:
    """(seeds, test images). With a normal class, it is the exported run with its threshold."""
    inspected = inspection(runs, arch)
    if inspected:
        return np.atleast_2d(inspected.predictions == runs.labels["test", "clean"])
    return runs.scores(arch, variant=_shipped(runs, arch))


def is_ready(runs: StudyRuns, arch: str) -> bool:
    """Whether it is right more often than always naming the largest class would be."""
    labels, correct = runs.labels["test", "clean"], runs.scores(arch, variant=_shipped(runs, arch))
    return bool(correct.all() or correct.mean() > np.bincount(labels).max() / len(labels) + 1e-12)


def not_ready(runs: StudyRuns, arch: str) -> Iterator[str]:
    labels = runs.labels["test", "clean"]
    largest = np.bincount(labels).argmax()
    name, is_largest = runs.data.classes[largest], labels == largest
    yield "No model is ready to label images on its own."
    yield (
        f"The best, {runs.label(arch)}, is right on {runs.scores(arch).mean():.1%} of the test "
        f'images, and always answering "{name}" would be right on {is_largest.mean():.1%}.'
    )
    flagged = runs.scores(arch, "prediction") != largest
    if is_largest.all() or flagged[:, ~is_largest].mean() <= flagged[:, is_largest].mean():
        return
    yield (
        f"It can still pick images for a person to check: it flags "
        f'{flagged[:, ~is_largest].mean():.0%} of those that are not "{name}", along with '
        f"{flagged[:, is_largest].mean():.0%} of those that are."
    )


def what_to_expect(choice: Choice, arch: str) -> Iterator[str]:
    """Its accuracy, and wherever another model is shown to beat it."""
    runs = choice.runs
    correct = shipped_correct(runs, arch)
    labels, data = runs.labels["test", "clean"], runs.dataset.name
    low, high = share_interval(correct.mean(axis=0), runs.units())
    if len(correct) > 1:
        over_seeds = mean_interval(sample(runs, "clean", arch))
        low, high = min(low, over_seeds.low), max(high, over_seeds.high)
    yield (
        f"On {TITLES.get(data, data)}, {runs.label(arch)} gets {correct.mean():.1%} of the "
        f"{counted(len(labels), 'test image')} right {_percent_interval(low, high)}."
    )
    if runs.majority_share:
        yield (
            f"Always naming the largest class gets {runs.majority_share:.1%}. When every class "
            f"counts alike, the model gets {metrics.balanced_top1(labels, correct):.1%}."
        )
    yield from _without_relatives(runs, correct.mean(axis=0))

    better: dict[str, list[str]] = {}
    for each in choice.differences:
        if each.rival != arch or each.measure not in BETTER or each.is_tie or not each.is_best:
            continue
        knows_less = runs.scores(each.leader).mean() <= correct.mean() - MOST_GIVEN_UP
        if each.leader in choice.excluded or (each.measure.endswith("ece") and knows_less):
            continue  # a model that knows far less is easily well calibrated
        better.setdefault(runs.label(each.leader), []).append(BETTER[each.measure])
    if better:
        yield f"But {'; '.join(f'{n} does better {listing(how)}' for n, how in better.items())}."


def _percent_interval(low: float, high: float) -> str:
    return f"(95% interval {100 * low:.1f} to {100 * high:.1f})"


def _without_relatives(runs: StudyRuns, correct: metrics.Array) -> Iterator[str]:
    others, units = np.flatnonzero(runs.unrelated()), runs.units()
    related = len(correct) - len(others)
    if not related:
        return
    if not len(others):
        yield "Every test image has a related photo in training, so expect less on new subjects."
        return
    interval = share_interval(correct[others], None if units is None else units[others])
    yield (
        f"A related photo is in training for {related:,} of the test images. On the other "
        f"{len(others):,}, it gets {correct[others].mean():.1%} {_percent_interval(*interval)}."
    )


def data_cautions(runs: StudyRuns) -> Iterator[str]:
    leaks, names = runs.dataset.leaks, runs.data.classes
    if leaks and not runs.dataset.doubts:  # which say it, unless a published study has none
        yield (
            f"The scores are flattered: {counted(len(leaks), 'picture')} can be found in more than "
            f"one of the data's own splits, as {listing(leaks[0][:2])}. The report lists every "
            "pair. Keep each picture's copies in one split, and run the study again."
        )
    yield from runs.dataset.doubts
    untested = np.delete(np.array(names, object), np.unique(runs.labels["test", "clean"]))
    if len(untested):
        more = [f"{len(untested) - 5} more"] if len(untested) > 5 else []
        shown = listing([*untested[:5], *more])
        yield f"These classes have no test image, so no score here covers them: {shown}."


def cautions(runs: StudyRuns) -> Iterator[str]:
    yield from data_cautions(runs)
    for run in runs.all_records:
        is_borrowed = run.job.spec.weights or run.job.spec.model.startswith(LIBRARIES)
        if is_borrowed and not all(attempt.code.split for attempt in run.attempts):
            yield (
                "Some models may be ranked too low: their runs started with oversized heads, or "
                "kept lagging BatchNorm statistics. `cnnvit run` with --retrain trains them anew."
            )
            break
    is_random = any(run.job.spec.head != "frozen" for run in runs.all_records)
    if len(runs.study.seeds) == 1 and is_random:
        yield "Each model was trained once, so the intervals leave out how much training varies."

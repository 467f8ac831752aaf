"""For someone with photos of their own: what to ship, in everyday words."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from cnnvit.analysis.choice import Choice
from cnnvit.analysis.inspection import Inspection, inspection
from cnnvit.analysis.intervals import share_interval
from cnnvit.analysis.runs import StudyRuns
from cnnvit.analysis.statuses import statuses_of
from cnnvit.errors import Refusal, counted
from cnnvit.metrics import Array
from cnnvit.records.resolved import is_trained, resolutions
from cnnvit.report.answer import answer
from cnnvit.report.commands import compare_command, export_command, run_command
from cnnvit.report.display import Paragraph, listing
from cnnvit.report.expectation import data_cautions, is_ready, not_ready
from cnnvit.study.datasets import DataName
from cnnvit.study.load import load_study
from cnnvit.study.schema import SMALL_MIB

MOST_CLASSES_NAMED = 3
TOO_WIDE = 0.3  # a range of accuracy that says nothing about whether a model is fit for use
MOST_ERRORS = 1 / 4  # with more, a model cannot work alone
LEAST_PASSED = 0.5  # of the normal photos. With fewer, a person still does most of the work.


class Tested:
    """How the run that would be exported does on test photos with no relative in training.

    If every test photo has such a relative, it is how the run does on them all.
    """

    def __init__(self, runs: StudyRuns, arch: str) -> None:
        scores = runs.best_run(arch).scores[runs.variant(arch), "test", "clean"]
        kept, units = runs.unrelated(), runs.units()
        self.is_fair = bool(kept.any())
        if not self.is_fair:
            kept = ~kept
        self.is_whole = bool(kept.all())
        self.correct: Array = scores["correct"][kept]
        self.labels: Array = runs.labels["test", "clean"][kept]
        self.accuracy = float(self.correct.mean())
        self.low, self.high = share_interval(self.correct, None if units is None else units[kept])


class Fitness(NamedTuple):
    is_fit: bool  # for use
    sentence: str


def shipping(choice: Choice) -> Iterator[Paragraph]:
    """The model with its accuracy, size, speed and fitness for use, and then the small one."""
    runs, arch = choice.runs, choice.arch
    if arch is None:
        yield next(each for each in answer(choice) if each.kind == "answer")
        return

    inspected = inspection(runs, arch)
    if inspected:
        told = _headline(runs.label(arch), _rates(inspected), _fitness_to_inspect(inspected))
    elif is_ready(runs, arch):
        tested = Tested(runs, arch)
        told = _headline(runs.label(arch), _accuracy(tested), _fitness(runs, tested))
    else:
        told = " ".join(not_ready(runs, arch))
    yield Paragraph(told, "answer")
    costs = [_cost(choice, arch), *_left_to_a_person(runs, arch), "To export it:"]
    yield Paragraph(" ".join(costs), command=export_command(runs, arch))

    if choice.small:
        yield _small_alternative(choice, choice.small)


def _headline(model: str, result: str, fitness: Fitness) -> str:
    opening = f"Ship {model}." if fitness.is_fit else f"The best model is {model}."
    return f"{opening} {result} {fitness.sentence}"


def _small_alternative(choice: Choice, arch: str) -> Paragraph:
    runs = choice.runs
    inspected = inspection(runs, arch)
    if inspected:
        result = f"passed {inspected.passed.share:.1%} and missed {inspected.missed.share:.1%}"
    else:
        result = f"got {Tested(runs, arch).accuracy:.1%} right"
    told = f"The small alternative is {runs.label(arch)}, which {result}. {_cost(choice, arch)}"
    return Paragraph(f"{told} To export it:", command=export_command(runs, arch))


def teaching(choice: Choice) -> Iterator[Paragraph]:
    """How to improve a small alternative that is only frozen, and is behind."""
    runs, arch, small = choice.runs, choice.arch, choice.small
    if not arch or not small or runs.study.models[small].head != "frozen":
        return
    if Tested(runs, small).accuracy < Tested(runs, arch).accuracy:
        command = run_command(runs, quick=None, max_file_mib=SMALL_MIB)
        yield Paragraph(
            "A large model can teach the small one, which often helps:", command=command
        )


def _accuracy(tested: Tested) -> str:
    photos = counted(len(tested.correct), "test photo")
    told = f"It got {tested.accuracy:.1%} of {photos} right"
    if not tested.is_whole:
        told += " (the others resemble its training photos too closely to count)"
    if not tested.is_fair:
        return f"{told}."
    return f"{told}, so expect {_percent_range(tested.low, tested.high)} on new photos like them."


def _percent_range(low: float, high: float) -> str:
    """Rounded outwards."""
    return f"{np.floor(100 * low + 1e-6):.0f} to {np.ceil(100 * high - 1e-6):.0f}%"


def _fitness(runs: StudyRuns, tested: Tested) -> Fitness:
    """It is judged by the low end of its range."""
    errors = 1 - tested.low
    if not tested.is_fair:
        return Fitness(False, "That proves little, as every test photo resembles a training photo.")
    if errors > MOST_ERRORS and tested.high - tested.low > TOO_WIDE:
        return Fitness(False, "There are too few test photos to show that it is fit for use.")
    if errors > MOST_ERRORS:
        told = (
            f"It is not fit to work alone, as up to {np.ceil(100 * errors - 1e-6):.0f}% of its "
            "answers may be wrong, but it can suggest labels for a person to confirm."
        )
        return Fitness(False, told)

    failed = []
    for label in np.unique(tested.labels):
        correct = tested.correct[tested.labels == label]
        _, high = share_interval(correct)
        if correct.mean() < 0.5 and high < tested.low:
            failed.append(label)
    told = f"It is fit for use if you can accept up to one wrong answer in {int(1 / errors):,}"
    if failed:
        told += f", but not for {named_classes(runs, failed)}, which it mostly gets wrong"
    return Fitness(True, f"{told}.")


def _rates(inspected: Inspection) -> str:
    passed, missed = inspected.passed, inspected.missed
    photos = f'{counted(passed.images, "test photo")} of "{inspected.normal}"'
    if not passed.images or not missed.images:
        return f"There are {photos}, and {missed.images:,} others."
    return (
        f"It passed {passed.share:.1%} of {photos} (expect "
        f"{_percent_range(passed.low, passed.high)}), and missed {missed.share:.1%} of the "
        f"{missed.images:,} others (expect {_percent_range(missed.low, missed.high)})."
    )


def _fitness_to_inspect(inspected: Inspection) -> Fitness:
    passed, missed = inspected.passed, inspected.missed
    limit = f"{100 * inspected.max_miss:g}%"
    if not passed.images or not missed.images:
        return Fitness(False, "It takes both kinds to show that a model is fit for use.")
    if inspected.promised_miss > inspected.max_miss:
        told = (
            f"It is not shown to be fit for use: the {inspected.held_out_defects:,} others that "
            f"set its threshold are too few to promise at most {limit} misses. They promise "
            f"{inspected.promised_miss:.1%}."
        )
        return Fitness(False, told)
    if missed.low > inspected.max_miss:
        return Fitness(False, f"It is not fit for use, as that is clearly over your {limit}.")
    if passed.share < LEAST_PASSED:
        told = f"It is of little use: to miss at most {limit}, it holds back most normal photos."
        return Fitness(False, told)
    told = (
        f"It is set to miss at most {limit}, so it is fit for use if a person can check what it "
        f"holds back, which may be {1 - passed.low:.0%} of the normal photos."
    )
    return Fitness(True, told)


def named_classes(runs: StudyRuns, labels: list[int]) -> str:
    names = [f'"{runs.data.classes[label]}"' for label in labels[:MOST_CLASSES_NAMED]]
    if len(labels) > len(names):
        names.append(f"{len(labels) - len(names)} more")
    return listing(names)


def _cost(choice: Choice, arch: str) -> str:
    own = choice.criteria.loc[arch]
    file_mib = own.get("file_mib", np.nan)
    if np.isnan(file_mib):
        file_mib = 4 * own["params"] / 2**20
    told = f"Its file takes {_rounded(file_mib)} MiB"
    latency_ms = own.get("latency_ms", np.nan)
    if np.isnan(latency_ms):
        return f"{told}."
    return f"{told}, and a photo takes about {_rounded(latency_ms)} ms."


def _left_to_a_person(runs: StudyRuns, arch: str) -> Iterator[str]:
    statuses = statuses_of(runs, runs.best_run(arch), runs.variant(arch))
    if statuses.test is not None:
        share = (statuses.test["confidence"] < statuses.min_confidence).mean()
        yield f"It marks {share:.0%} of the test photos as unsure, for a person to check."


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 9.95 else f"{value:.2g}"


def changed_data(choice: Choice) -> Iterator[Paragraph]:
    runs = choice.runs
    if runs.study.is_public or not choice.arch:
        return
    if _ran_on_an_earlier_version(runs):
        told = (
            "The photos or labels have changed since an earlier run, so this accuracy is not "
            "comparable with that one. To compare the two models, export this one and run:"
        )
        yield Paragraph(told, "note", compare_command(runs, choice.arch))


def _ran_on_an_earlier_version(runs: StudyRuns) -> bool:
    """Whether the study had finished on other images of the same task, before it ran on these."""
    today, is_earlier = runs.dataset, False
    with suppress(Refusal):  # its file has gone, and then no command finds its earlier runs either
        for study in resolutions(load_study(runs.study.path), runs.store, by_command=True):
            is_same_task = any(_is_same_task(today, dataset) for dataset in study.datasets)
            if today.digest in [dataset.digest for dataset in study.datasets]:
                is_earlier = True  # they come newest first
            elif is_earlier and is_same_task and is_trained(study, runs.store):
                return True
    return False


def _is_same_task(today: DataName, earlier: DataName) -> bool:
    """It lies in the same place, or has most of today's classes."""
    if not earlier.path:
        return False
    shared = set(today.class_names) & set(earlier.class_names)
    return earlier.path == today.path or 2 * len(shared) > len(today.class_names)


def warnings(runs: StudyRuns) -> list[str]:
    """Whatever may spoil the figures, each with its remedy."""
    told = list(data_cautions(runs))
    missing = [each.label for each in runs.study.candidates if each.fate == "not loaded"]
    if missing:
        told.append(f"Some models could not be loaded, and were not tried: {listing(missing)}.")
    return told


def warnings_in_short(runs: StudyRuns) -> Iterator[Paragraph]:
    """The opening words of each."""
    openings = [re.split(r"[.:] ", warning)[0].rstrip(".") for warning in warnings(runs)]
    if openings:
        yield Paragraph(f"Warnings, explained at the report's end: {'; '.join(openings)}.", "note")


def notes_on_one_line(choice: Choice) -> Iterator[Paragraph]:
    """For the terminal."""
    notes = [*warnings_in_short(choice.runs), *changed_data(choice)]
    if notes:
        yield Paragraph(" ".join(note.text for note in notes), "note", notes[-1].command)

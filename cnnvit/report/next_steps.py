"""At most three things to do next, each with its evidence and its command."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import pandas as pd

from cnnvit.analysis.choice import Choice
from cnnvit.analysis.improvement import Forecast, inseparable_pair, needs_table
from cnnvit.analysis.inspection import inspection
from cnnvit.analysis.thresholds import defects_needed
from cnnvit.errors import counted
from cnnvit.report.advice import MOST_CLASSES_NAMED, Tested, named_classes
from cnnvit.report.commands import model_folder, run_command
from cnnvit.report.display import Paragraph

MOST_STEPS = 3
FEW_ERRORS = 0.02  # with fewer, fine-tuning has little to gain


class Evidence(NamedTuple):
    answers: pd.DataFrame  # of the chosen run, to the test images
    held_out: pd.DataFrame
    forecast: Forecast | None


def next_steps(choice: Choice, evidence: Evidence) -> Iterator[Paragraph]:
    steps = islice(_steps(choice, evidence), MOST_STEPS)
    for number, (text, command) in enumerate(steps, 1):
        yield Paragraph(f"{number}. {text}", "step", command)


def _steps(choice: Choice, evidence: Evidence) -> Iterator[tuple[str, str]]:
    """Each one's words and command. Those that mend the data come first, as they gain most."""
    runs, arch = choice.runs, choice.arch
    answers, held_out, forecast = evidence
    if not choice.criteria["above_chance"].any():
        told = (
            f"Look at some photos of each class at {max(map(runs.study.size_of, runs.archs))} "
            "pixels, as the models do. If you cannot tell them apart, crop them closer. If you "
            f"can, {sum(runs.data.counts.values()):,} photos are too few, so add more. Then run:"
        )
        yield told, run_command(runs)
        return

    inspected = inspection(runs, arch) if arch else None
    if inspected and inspected.max_miss < inspected.promised_miss < 1:
        times = defects_needed(inspected.max_miss) / defects_needed(inspected.promised_miss)
        times = math.ceil(10 * times) / 10
        told = (
            f"To promise at most {100 * inspected.max_miss:g}% misses, you need about "
            f'{times:g} times as many photos that are not "{inspected.normal}". '
            "Add new subjects, and run:"
        )
        yield told, run_command(runs)

    pair = inseparable_pair(held_out)
    if pair and len(runs.data.classes) > 2:
        names = named_classes(runs, [pair.first, pair.second])
        told = (
            f"Merge {names}, unless you can tell them apart yourself: {pair.crossed:.0%} of their "
            "photos get the other's name. Give them one label, and run:"
        )
        yield told, run_command(runs)

    disputed = held_out["disputed"].sum()
    if disputed:
        labels = counted(disputed, "label")
        told = (
            f"Check {labels} at the top of suspects.csv. Export first, to have a model to compare "
            "with. Then correct what is wrong, and run:"
        )
        yield told, run_command(runs)

    if arch is None:
        return
    model, tested = model_folder(runs, arch), Tested(runs, arch)
    if forecast and not forecast.is_flat:
        neediest = list(needs_table(held_out).index[:MOST_CLASSES_NAMED])
        which = f", above all of {named_classes(runs, neediest)}" if neediest else ""
        told = (
            f"Take more photos{which}: twice as many would probably gain "
            f"{100 * forecast.gain:.1f} points. Put them in a new folder inside yours. The export "
            "can draft their labels, which you correct before you run again:"
        )
        yield told, f"cnnvit predict {model} NEW-PHOTOS --csv > NEW-PHOTOS/labels.csv"

    is_wrong = ~answers["correct"]
    if runs.study.is_quick and is_wrong.mean() > FEW_ERRORS:
        mistakes = counted(is_wrong.sum(), "mistake")
        told = f"Try fine-tuning, which --quick left out. It may mend some of the {mistakes}:"
        yield told, run_command(runs, quick=None)

    told = (
        f"Test it where it will work, since its score rests on "
        f"{counted(len(tested.correct), 'photo')}. Label some new ones from there, and run:"
    )
    yield told, f"cnnvit score {model} NEW-PHOTOS"

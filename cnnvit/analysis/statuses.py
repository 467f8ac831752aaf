"""When an export's answer is `ok`: the limits, and what they do to the test images."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cnnvit.analysis.inspection import Inspection, Rate, answers_on, held_out_answers, inspect_run
from cnnvit.analysis.runs import ScoredRun, StudyRuns
from cnnvit.analysis.thresholds import SureLimit, sure_limit
from cnnvit.decision import class_probabilities

NEVER = 2.0  # a confidence that no answer has


@dataclass(frozen=True)
class Refusals:
    """How the status `unfamiliar` did."""

    own: Rate  # of the test images
    unseen_classes: dict[str, float]  # the share of each that is refused when it is left out


@dataclass(frozen=True)
class Statuses:
    temperature: float
    offsets: list[float]  # for `class_probabilities`
    inspection: Inspection | None
    # These are missing if the run has no stored logits and its images are gone.
    sure: SureLimit | None = None
    min_confidence: float = 0.0
    held_out_images: int = 0
    test: pd.DataFrame | None = (
        None  # a row an image: label, prediction, correct, confidence, group
    )


def statuses_of(runs: StudyRuns, run: ScoredRun, runtime: str) -> Statuses:
    # An fp32 file that could not be scored gives the logits that PyTorch does.
    temperature = run.temperatures.get(runtime, run.temperatures["base"])
    inspection = inspect_run(runs, run, runtime)
    offsets = inspection.offsets if inspection else [0.0] * runs.dataset.classes
    held = held_out_answers(runs, run, runtime)
    test = answers_on(runs, run, runtime, "test")
    if held is None or test is None:
        return Statuses(temperature, offsets, inspection)

    probabilities = class_probabilities(held.logits, temperature, offsets)
    correct = probabilities.argmax(axis=1) == held.labels
    target = runs.study.evaluation.target_accuracy
    wanted = 1 - target if target else float(1 - correct.mean()) / 2
    sure = sure_limit(probabilities.max(axis=1), correct, held.groups, wanted)
    # A rate that the user has asked for is never replaced by a worse one.
    min_confidence = NEVER if target and not sure.is_as_wanted else sure.confidence

    probabilities = class_probabilities(test.logits, temperature, offsets)
    predictions = probabilities.argmax(axis=1)
    columns = {
        "label": test.labels,
        "prediction": predictions,
        "correct": predictions == test.labels,
        "confidence": np.max(probabilities, axis=1),
        "group": test.groups,
    }
    tested = pd.DataFrame(columns)
    return Statuses(temperature, offsets, inspection, sure, min_confidence, len(correct), tested)

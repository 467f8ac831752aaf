"""Whether a run folder holds the whole, unchanged run that a job asks for."""

from collections import defaultdict

from cnnvit.errors import Refusal
from cnnvit.records.run import CHECKPOINT, WEIGHTS, RunFolder
from cnnvit.study.identity import Job, RunSpec

SPLIT_KEYS = ("validation_fraction", "split_seed")
AUGMENTATION_KEYS = ("crop_padding", "flip", "resized_crop", "jitter", "noise")
PREPROCESSING_KEYS = ("image_size", "mean", "std", *AUGMENTATION_KEYS)
OTHER_SPLIT = "today's code splits its images otherwise, to keep related photos on one side"


class Outdated(Refusal):
    """Runs that today's code would not make. `reasons` has each one's, by its title."""

    def __init__(self, reasons: dict[str, list[str]]) -> None:
        self.reasons, titles = reasons, defaultdict(list)
        for title, why in reasons.items():
            titles["; ".join(why)].append(title)
        listed = "".join(f"- {', '.join(each)}: {why}.\n" for why, each in titles.items())
        super().__init__(
            f"The code has changed since these runs were made:\n{listed}Go back to the code that "
            "made them, or give `cnnvit run` the flag --retrain. That trains them anew, and keeps "
            "your old ones in the runs folder, under outdated/. Nothing has been changed."
        )


def differences(wanted: RunSpec, found: RunSpec) -> list[str]:
    """How `found` is another run than `wanted`, in the protocol's terms."""
    reasons = []
    for key, value in wanted.recipe:
        if (other := getattr(found.recipe, key)) == value:
            continue
        if key == "epochs" and other < value:
            reasons.append(f"truncated run: {other} of {value} epochs")
        else:
            kind = "preprocessing" if key in PREPROCESSING_KEYS else "recipe"
            kind = "split" if key in SPLIT_KEYS else kind
            reasons.append(f"different {kind}: {key} is {other}, not {value}")
    for key, value in wanted:
        if key != "recipe" and (other := getattr(found, key)) != value:
            reasons.append(f"different {key}: {str(other)[:40]}, not {str(value)[:40]}")
    return reasons


def faults(run: RunFolder, wanted: RunSpec) -> list[str]:
    """Every reason not to trust a run that has a completion record; empty if there is none."""
    reasons = []
    try:
        done = run.completion()
        if (newest := max((a.number for a in run.attempts()), default=0)) > done.attempt:
            reasons.append(f"stale attempt: completed by attempt {done.attempt}, of {newest}")
    except Refusal as error:
        return [str(error)]
    for name in done.checksums:
        try:
            if name != WEIGHTS or (run / name).exists():  # a record without weights still reports
                run.checked(name)
        except Refusal as error:
            reasons.append(str(error))
    if not reasons:
        reasons += differences(wanted, run.spec())
    last = wanted.recipe.last_epoch(done.best_epoch)
    if not reasons and (epochs := len(run.history())) != last:
        reasons.append(f"truncated run: {epochs} of {last} epochs")
    return reasons


def advice(run: RunFolder) -> str:
    return f"Restore {run.folder} from a copy, or delete it and `cnnvit run` makes it again."


def without_weights(run: RunFolder) -> str:
    """A published record may have none. A run of the user's own has lost them."""
    is_own = (run / "local").is_dir()
    return f"{run / WEIGHTS} is missing. " + (
        advice(run) if is_own else "It was published without weights: `cnnvit run` with --retrain."
    )


def restart_notice(job: Job) -> str:
    return f"{job.title} has lost its {CHECKPOINT}, so it trains from the start."


def verify(run: RunFolder, wanted: RunSpec) -> None:
    if reasons := faults(run, wanted):
        raise Refusal("\n".join([*reasons, advice(run)]))

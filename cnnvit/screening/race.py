"""A study's screen: its models race, frozen, on more and more of the images."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from cnnvit.analysis import screening as rules
from cnnvit.analysis.inspection import normal_class
from cnnvit.analysis.thresholds import pass_rate
from cnnvit.data.dataset import fetch_images, open_dataset
from cnnvit.errors import OFFLINE, Refusal, counted
from cnnvit.metrics import Array, balanced_top1
from cnnvit.models.budget import build_arch
from cnnvit.records import provenance
from cnnvit.records.files import write_sealed
from cnnvit.records.formats import Cost, Progress, Screened, Screening
from cnnvit.records.screens import progress_file, screen_file
from cnnvit.records.store import Store
from cnnvit.screening.costs import costs_of
from cnnvit.study.finalists import at_size, of_finalists, parse_arch
from cnnvit.study.identity import plan_job
from cnnvit.study.schema import FROZEN, SMALL_MIB, Study
from cnnvit.training.device import Machine
from cnnvit.training.fast.layers import keep_freed_memory
from cnnvit.training.frozen import Frozen


class Race:
    """What is known of each model so far. Its methods yield how far they are, in words."""

    def __init__(self, study: Study, machine: Machine, store: Store) -> None:
        self.study, self.machine, self.store = study, machine, store
        (self.name,) = study.datasets
        self.dataset = open_dataset(self.name, study.recipe)
        self.normal = normal_class(study, self.dataset.classes)
        self.costs: dict[str, Cost] = {}
        self.found: dict[str, Screened] = {}
        self.merits: dict[str, float] = {}  # of the models that saw every image
        self.unfetched: list[str] = []
        self.started = time.monotonic()

    def enter(self, archs: list[str]) -> rules.Admission:
        """Measures these models too, and returns how all stand to the limits, fastest first."""
        self.costs |= costs_of(self.study, archs, self.machine).with_heads(self.name.classes)
        by_speed = sorted(self.costs, key=lambda arch: self.costs[arch].macs)
        admission = rules.admit(self.study, {arch: self.costs[arch] for arch in by_speed})
        for arch in archs:
            why = admission.ruled_out.get(arch, "")
            self.found[arch] = Screened(cost=self.costs[arch], dropped=why, is_over=bool(why))
        return admission

    def _note(self, arch: str, **known: object) -> None:
        self.found[arch] = self.found[arch].model_copy(update=known)

    def _load(self, arch: str) -> Frozen:
        study = of_finalists(self.study, [arch + FROZEN])
        job = plan_job(study, arch + FROZEN, 0, self.name)
        torch.manual_seed(0)
        model = build_arch(study, job.arch, self.name.classes)
        fetch_images(self.name, study)
        dataset = open_dataset(self.name, job.spec.recipe)
        return Frozen(job, [dataset["train"], dataset["validation"]], model, self.machine)

    def run(self, contests: list[list[str]], in_rounds: bool = True) -> Iterator[str]:
        """A model stays for as long as it can win one of the contests."""
        assert self.study.screen
        left: dict[str, Frozen] = {}
        for arch in dict.fromkeys(arch for contest in contests for arch in contest):
            yield f"Loading {arch}"
            try:
                left[arch] = self._load(arch)
            except Refusal as error:
                self._note(arch, dropped=str(error.__cause__ or error))
                self.unfetched.append(arch)
        if not left:
            return
        pool = next(iter(left.values()))
        order = rules.in_turns(pool.labels)
        counts = rules.rounds(len(order), self.name.classes) if in_rounds else [len(order)]
        for count in counts:
            rows = np.sort(order[:count])
            scored = rules.can_be_scored(pool.labels[rows], pool.families[rows])
            labels, correct = pool.labels[rows][scored], {}
            for arch, frozen in left.items():
                for done in frozen.extend(rows):
                    at = f"{arch}, image {done:,} of {count:,}"
                    yield f"Screening {counted(len(left), 'model')}: {at}"
                logits = frozen.cross_validate(rows).logits[scored]
                correct[arch] = logits.argmax(axis=1) == labels
                accuracy = round(balanced_top1(labels, correct[arch]), 9)
                self._note(arch, images=count, accuracy=accuracy)
                if count == len(order):
                    self.merits[arch] = self._merit(logits, labels, accuracy)
                self._write_progress(left)
            finalists = self.study.screen.finalists
            staying = rules.survivors(correct, labels, contests, finalists, count == counts[0])
            left = {arch: frozen for arch, frozen in left.items() if arch in staying}

    def _merit(self, logits: Array, labels: Array, accuracy: float) -> float:
        if self.normal is None:
            return accuracy
        passed = pass_rate(logits, labels, self.normal, self.study.selection.max_miss)
        return passed + 1e-6 * accuracy  # which settles a tie

    def _write_progress(self, left: dict[str, Frozen]) -> None:
        """In images, as if no more models were dropped."""
        done = sum(own.images for own in self.found.values())
        to_do = sum(len(own.labels) - self.found[arch].images for arch, own in left.items())
        pace = (time.monotonic() - self.started) / done
        progress = Progress(step=done, steps=done + to_do, seconds_per_step=pace)
        write_sealed(progress_file(self.study, self.store), progress)


def screen(study: Study, machine: Machine, store: Store) -> Iterator[str]:
    """Stores the screening, and yields how far it is."""
    assert study.screen
    keep_freed_memory()
    race = Race(study, machine, store)
    admission = race.enter(list(study.models))
    teachers = rules.may_teach(study, admission)
    if admission.eligible:
        with_teachers = [[*admission.eligible, *teachers]] if teachers else []
        yield from race.run([*admission.contests, *with_teachers])
    if not rules.winners(race.merits, admission.contests):
        told = "".join(f"- {study.labels[a]}: {own.dropped}\n" for a, own in race.found.items())
        advice = OFFLINE if race.unfetched else "Raise a limit."
        raise Refusal(f"No model is left:\n{told}{advice}")

    (best,) = rules.winners(race.merits, [[*admission.eligible, *teachers]])
    teacher = best if best in teachers else None  # only a better model has something to teach

    larger = _worth_enlarging(study, race, rules.winners(race.merits, admission.contests))
    admission = race.enter(larger)
    yield from race.run([[a for a in larger if a in admission.eligible]], in_rounds=False)

    # A model is tuned at the better of its sizes only.
    sizes: dict[str, list[str]] = {}
    for arch in admission.eligible:
        sizes.setdefault(parse_arch(study, arch).key, []).append(arch)
    at_best_size = rules.winners(race.merits, list(sizes.values()))
    most = 1 if teacher else study.screen.finalists
    screening = Screening(
        hardware=machine.hardware,
        commit=provenance.commit(),
        split_digest=race.dataset.split_digest,
        settings=study.screen,
        models=race.found,
        unfetched=tuple(race.unfetched),
        frozen=tuple(rules.winners(race.merits, admission.contests)),
        tuned=tuple(rules.worth_tuning(race.merits, at_best_size, most)),
        teacher=teacher,
        int8=tuple(admission.as_int8),
    )
    write_sealed(screen_file(study, store), screening)
    progress_file(study, store).unlink(missing_ok=True)


def _worth_enlarging(study: Study, race: Race, winners: list[str]) -> list[str]:
    """The small ones among the winners. A large model gains more from the same time in tuning."""
    assert study.screen
    size = study.screen.larger_size
    if not size or size <= study.recipe.image_size:
        return []
    return [
        at_size(arch, size)
        for arch in winners
        if race.costs[arch].figures["file_mib"] <= rules.INT8_SMALLER * SMALL_MIB
        and race.merits[arch] < rules.NOTHING_TO_GAIN
    ]

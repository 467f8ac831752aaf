"""What a screen has stored, and the ordinary study of finalists that follows from it."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from cnnvit import places
from cnnvit.errors import Refusal
from cnnvit.records.files import read_sealed
from cnnvit.records.formats import Costs, Progress, Screening
from cnnvit.records.store import Store
from cnnvit.study.finalists import costs_id, of_finalists, parse_arch, screen_id
from cnnvit.study.recipe import Tuning
from cnnvit.study.schema import FROZEN, TAUGHT, Candidate, Study


def costs_file(study: Study) -> Path:
    """In the cache, since the costs are this machine's and no result of the study."""
    return places.cache() / "costs" / f"{costs_id(study)}.json"


def read_costs(study: Study) -> Costs | None:
    with suppress(Refusal):  # they are soon measured again
        return read_sealed(costs_file(study), Costs)
    return None


def screen_file(study: Study, store: Store) -> Path:
    return store.folder / "screens" / f"screen-{screen_id(study, study.datasets[0])}.json"


def progress_file(study: Study, store: Store) -> Path:
    return screen_file(study, store).with_suffix(".progress")


def screen_progress(study: Study, store: Store) -> Progress | None:
    with suppress(Refusal, OSError):
        return read_sealed(progress_file(study, store), Progress)
    return None


def stored_screen(study: Study, store: Store, use_published: bool = True) -> Path | None:
    """Ours, or else a published one."""
    own = screen_file(study, store)
    roots = places.roots() if use_published else []
    published = [root / "reports" / study.name / "records" / own.name for root in roots]
    return next(filter(Path.is_file, [own, *published]), None)


def read_screening(study: Study, store: Store, use_published: bool = True) -> Screening | None:
    file = stored_screen(study, store, use_published)
    try:
        return read_sealed(file, Screening) if file else None
    except Refusal as error:
        raise Refusal(f"{error} Delete it, and `cnnvit run` screens again.") from None


def finalists(study: Study, store: Store, more_seeds: int = 0) -> Study:
    """With the seeds that all finalists have finished, or else the first, and `more_seeds`.

    A quick study fine-tunes nothing, but keeps the models that have been fine-tuned already.
    """
    screening = read_screening(study, store)
    if not (study.screen and screening):
        raise Refusal(f"{study.name}'s screen has not ended. `cnnvit run` goes on with it.")

    def study_of(archs: list[str], seeds: int) -> Study:
        if not screening.settings:
            return _as_trained(of_finalists(study, archs, seeds, pooled=False), store)
        return of_finalists(study, archs, seeds, teacher=screening.teacher, int8=screening.int8)

    def is_trained(archs: list[str], seeds: int) -> bool:
        return all(store.find(job).is_complete for job in store.jobs(study_of(archs, seeds)))

    tuned = [arch + TAUGHT if screening.teacher else arch for arch in screening.tuned]
    if study.screen.quick:
        tuned = [arch for arch in tuned if is_trained([arch], 1)]
    seeds = 1
    while tuned and seeds < len(study.seeds) and is_trained(tuned, seeds + 1):
        seeds += 1
    chosen = study_of([arch + FROZEN for arch in screening.frozen] + tuned, seeds + more_seeds)
    teacher = screening.teacher if tuned else None
    candidates = tuple(_candidate(study, screening, arch, teacher) for arch in screening.models)
    changes = {"candidates": candidates, "is_quick": bool(screening.tuned and not tuned)}
    return chosen.model_copy(update=changes)


def _as_trained(study: Study, store: Store) -> Study:
    """An earlier release's finalists, with the epochs and rates that its `photos` gave them."""
    stored = [run.spec() for run in store.others() if run.is_complete]
    for job in store.jobs(study):
        if job.spec.head == "frozen" or store.find(job).is_complete:
            continue
        for spec in stored:
            if spec.model_copy(update={"recipe": job.spec.recipe}) == job.spec:
                tuning = Tuning(**spec.recipe.model_dump(include=set(Tuning.model_fields)))
                entry = study.models[job.arch].model_copy(update={"recipe": tuning})
                then = spec.recipe.model_dump(include={"epochs", "patience"})
                changes = {
                    "models": study.models | {job.arch: entry},
                    "recipe": study.recipe.model_copy(update=then),
                }
                study = study.model_copy(update=changes)
    return study


def _candidate(study: Study, screening: Screening, arch: str, teacher: str | None) -> Candidate:
    own, parts = screening.models[arch], parse_arch(study, arch)
    fate: Literal["finalist", "behind", "over a limit", "teacher", "not loaded"] = "behind"
    if arch in (*screening.frozen, *screening.tuned):
        fate = "finalist"
    elif arch == teacher:
        fate = "teacher"
    elif arch in screening.unfetched:
        fate = "not loaded"
    elif own.is_over or not own.images:
        fate = "over a limit"
    return Candidate(
        arch=arch,
        label=parts.label(study),
        licence=study.models[parts.key].licence,
        image_size=parts.size or study.recipe.image_size,
        params=own.cost.params,
        macs=own.cost.macs,
        latency_ms=own.cost.latency_ms,
        file_mib=own.cost.figures["file_mib"],
        images=own.images,
        accuracy=own.accuracy,
        fate=fate,
        reason="" if fate in ("finalist", "behind") else own.dropped,
    )

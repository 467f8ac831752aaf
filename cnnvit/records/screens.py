"""What a screen has stored, and the ordinary study of finalists that follows from it."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from cnnvit import places
from cnnvit.errors import Refusal
from cnnvit.records.files import read_sealed
from cnnvit.records.formats import Costs, Progress, Screening
from cnnvit.records.store import Store
from cnnvit.study.finalists import costs_id, of_finalists, screen_id
from cnnvit.study.schema import FROZEN, Candidate, Study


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

    def is_trained(archs: list[str], seeds: int) -> bool:
        jobs = store.jobs(of_finalists(study, archs, seeds))
        return all(store.find(job).is_complete for job in jobs)

    tuned = [arch for arch in screening.tuned if not study.screen.quick or is_trained([arch], 1)]
    seeds = 1
    while tuned and seeds < len(study.seeds) and is_trained(tuned, seeds + 1):
        seeds += 1
    archs = [arch + FROZEN for arch in screening.frozen] + tuned
    candidates = tuple(_candidate(study, screening, arch) for arch in screening.models)
    chosen = of_finalists(study, archs, seeds + more_seeds)
    return chosen.model_copy(update={"candidates": candidates})


def _candidate(study: Study, screening: Screening, arch: str) -> Candidate:
    own = screening.models[arch]
    fate: Literal["finalist", "behind", "over a limit", "not loaded"] = "behind"
    if arch in (*screening.frozen, *screening.tuned):
        fate = "finalist"
    elif arch in screening.unfetched:
        fate = "not loaded"
    elif not own.images:
        fate = "over a limit"
    return Candidate(
        arch=arch,
        label=study.labels[arch],
        licence=study.models[arch].licence,
        params=own.cost.params,
        macs=own.cost.macs,
        latency_ms=own.cost.latency_ms,
        file_mib=own.cost.figures["file_mib"],
        images=own.images,
        accuracy=own.accuracy,
        fate=fate,
        reason="" if own.images else own.dropped,
    )

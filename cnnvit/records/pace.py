"""The pace of training for a study and its baseline, whose runs may come from other machines."""

from pathlib import Path

from cnnvit import places
from cnnvit.errors import Refusal
from cnnvit.records.files import read_sealed, write_sealed
from cnnvit.records.formats import Pace
from cnnvit.records.store import Store
from cnnvit.study.identity import Job
from cnnvit.study.load import load_study
from cnnvit.study.schema import Study

PACE = "pace.json"


def to_pace(study: Study, store: Store) -> dict[str, Job]:
    """By run id, the first seed of each model in both studies. Empty if there is no such pair."""
    if not study.baseline:
        return {}
    try:
        jobs = store.jobs(study) + store.jobs(load_study(study.baseline), store.datasets(study))
    except Refusal:  # a search has not ended, so its recipe is not known
        return {}
    return {job.spec.id: job for job in jobs if job.seed == job.study.seeds[0]}


def find_pace(study: Study, store: Store) -> Pace | None:
    """The user's own or else the published one, if it is of these models and recipes."""
    wanted = to_pace(study, store)
    published = [root / "reports" / study.name / "records" for root in places.roots()]
    for path in (folder / PACE for folder in (store.study_folder(study), *published)):
        if wanted and path.is_file():
            try:
                pace = read_sealed(path, Pace)
            except Refusal as error:
                raise Refusal(f"{error} Delete it, and `cnnvit run` measures it again.") from None
            if wanted.keys() <= pace.ms_per_image.keys():
                return pace
    return None


def lacks_pace(study: Study, store: Store) -> bool:
    return bool(to_pace(study, store)) and not find_pace(study, store)


def write_pace(folder: Path, pace: Pace) -> None:
    write_sealed(folder / PACE, pace)

import os
import shutil

# The tests run side by side, so each gets one core. torch reads this as it loads.
os.environ.update(OMP_NUM_THREADS="1", LOKY_MAX_CPU_COUNT="1")
# Most tests must work offline, so they do without the model that finds related photos.
os.environ["CNNVIT_FIND_RELATED"] = "0"

import pytest
from filelock import FileLock
from helpers import TINY, complete_study
from hypothesis import settings

from cnnvit.data.cache import prepare
from cnnvit.records.store import Store
from cnnvit.study.load import load_study

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-faults", action="store_true", help="100 kills, and every damaged file")
    parser.addoption("--fault-seed", type=int, default=0, help="draws the faults and their moments")


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """No test reads or writes the user's cache or runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CNNVIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CNNVIT_RUNS", str(tmp_path_factory.mktemp("runs")))
        yield


@pytest.fixture(scope="session")
def study():
    return load_study(TINY)


@pytest.fixture(scope="session")
def trained(study, own_folders, tmp_path_factory):
    """Real records of the tiny study, made once for all workers. `store` is a copy to change."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base
    with FileLock(shared / "trained.lock"):
        if not (shared / "trained").exists():
            complete_study(study, Store(shared / "training")).folder.rename(shared / "trained")
    prepare("digits", study.recipe.image_size)  # each worker has its own cache
    return Store(shutil.copytree(shared / "trained", base / "own-trained"))


@pytest.fixture
def store(trained, tmp_path):
    return Store(shutil.copytree(trained.folder, tmp_path / "runs"))


def pytest_collection_modifyitems(items):
    """Each of two workers starts on a half. The longest tests open them, so neither ends late."""
    for name, place in (("test_slurm.py", 0), ("test_kills.py", len(items) // 2)):
        long = [item for item in items if item.path.name == name]
        rest = [item for item in items if item.path.name != name]
        items[:] = [*rest[:place], *long, *rest[place:]]

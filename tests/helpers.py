import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
TINY = ROOT / "tests" / "tiny.yaml"
TINY_CNN = {"widths": [8, 16], "depths": [1, 1]}
CNNVIT = [sys.executable, "-m", "cnnvit.cli"]


def cpu(precision="fp32"):
    import torch

    from cnnvit.training.device import Machine

    return Machine(torch.device("cpu"), precision)


def train(job, store, machine=None):
    from cnnvit.data.cache import prepare
    from cnnvit.training.attempt import train_run

    prepare(job.dataset.name, job.spec.recipe.image_size)
    list(train_run(job, store.own(job), machine or cpu()))
    return store.own(job)


def complete_study(study, store):
    """What `cnnvit run` does before it reports, in this process."""
    from cnnvit.deploy.exports import export_runs
    from cnnvit.deploy.latency import time_runs
    from cnnvit.evaluation.evaluate import evaluate
    from cnnvit.study.stages import all_stages

    runs = [(job, train(job, store)) for job in store.jobs(study)]
    list(evaluate(runs, all_stages(study), cpu()))
    list(export_runs([(job, run) for job, run in runs if run.awaits_export(job)]))
    time_runs(runs, cpu())
    return store


def audit(path, **keys):
    import cnnvit

    return cnnvit.audit_data(path, image_size=32, **keys).as_json()


def write_study(folder, text, name="mine"):
    path = folder / f"{name}.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def variant(folder, text, name="mine"):
    """The tiny study with some keys changed."""
    from cnnvit.study.load import load_study

    return load_study(write_study(folder, f"extends: '{TINY}'\n{text}", name))


def reseal(path, kind, **changes):
    """Changes a sealed file as the code that wrote it might have, so its checksum is good."""
    from cnnvit.records.files import read_sealed, write_sealed

    return write_sealed(path, read_sealed(path, kind).model_copy(update=changes))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def command(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    return done.returncode, done.stdout + done.stderr


def examples(count, size=8):
    import torch

    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (count, size, size, 3), generator=generator).byte()
    return pixels, torch.arange(count) % 3


def interrupt(job, store, machine, epochs):
    """Stops as a kill would, just after the checkpoint of this epoch."""
    from cnnvit.training.attempt import train_run

    attempt = train_run(job, store.own(job), machine)
    next(p for p in attempt if p.step * job.spec.recipe.epochs >= epochs * p.steps)
    attempt.close()


def picture(seed):
    """Smooth, as photos are."""
    coarse = np.random.default_rng(seed).integers(40, 200, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((64, 48), Image.Resampling.BICUBIC)

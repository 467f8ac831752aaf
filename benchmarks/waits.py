"""Times what a user waits for, in this checkout and another by turns, and prints the ratios."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

HERE = Path(__file__).resolve().parents[1]
CNNVIT = [sys.executable, "-m", "cnnvit.cli"]
GROUPS = ("tiny", "report", "demo", "data")
PHOTOS, AUDITED = 1000, (6000, 60_000)
Step = tuple[str | None, list[str | Path]]  # a step without a name only prepares the next


def make_photos(folder: Path) -> None:
    """One as a phone takes them, and many of the size that data sets have."""
    (folder / "many").mkdir(parents=True)
    photos = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    photos[0].resize((4032, 3024)).save(folder / "one.jpg", quality=90)
    for number in range(PHOTOS):
        photos[number % 2].rotate(number).save(folder / f"many/{number}.jpg", quality=90)


def make_classes(folder: Path, count: int) -> None:
    """Small JPEGs of smooth random colours, in 20 class folders."""
    rng = np.random.default_rng(count)
    for number in range(count):
        (own := folder / f"class-{number % 20}").mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8))
        image.resize((128, 96)).save(own / f"{number}.jpg")


def steps(groups: list[str], new: Path, photos: Path) -> Iterator[Step]:
    if "tiny" in groups:
        tiny: list[str | Path] = ["tests/tiny.yaml", "--runs", new / "tiny"]
        for name in ("cnnvit run tests/tiny.yaml", "cnnvit run, with nothing left to do"):
            yield name, [*CNNVIT, "run", *tiny, "--out", new / "tiny-report"]
        model = new / "model"
        yield None, [*CNNVIT, "export", *tiny, "--arch", "cnn", "--out", model]
        yield "cnnvit predict, one photo", [*CNNVIT, "predict", model, photos / "one.jpg"]
        yield f"cnnvit predict, {PHOTOS:,} photos", [*CNNVIT, "predict", model, photos / "many"]
    if "report" in groups:
        folders: list[str | Path] = ["--runs", new / "paper", "--out", new / "paper-report"]
        yield "cnnvit report paper", [*CNNVIT, "report", "paper", *folders]
    if "demo" in groups:
        folders = ["--runs", new / "demo", "--out", new / "demo-report"]
        yield "./run_all.sh", ["bash", "run_all.sh", *folders]
    for count in AUDITED if "data" in groups else ():
        yield f"cnnvit data, {count:,} photos", [*CNNVIT, "data", photos / str(count)]


def seconds(words: list[str | Path], checkout: Path, cache: Path) -> float:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    own = {"PYTHONPATH": str(checkout), "PATH": path, "CNNVIT_CACHE": str(cache)}
    # As after an install, each side's source is compiled once.
    environment = {**os.environ, **own, "PYTHONDONTWRITEBYTECODE": ""}
    started = time.perf_counter()
    done = subprocess.run(words, cwd=checkout, env=environment, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"In {checkout}, {words} failed:\n{done.stderr.decode(errors='replace')}")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.waits", description=__doc__)
    parser.add_argument("--against", type=Path, required=True, help="another checkout")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    options = parser.parse_args()
    sides = list(enumerate([options.against.resolve(), HERE]))
    taken: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    with tempfile.TemporaryDirectory() as scratch:
        make_photos(photos := Path(scratch, "photos"))
        for count in AUDITED if "data" in options.only else ():
            make_classes(photos / str(count), count)
        for _, checkout in sides:
            seconds([sys.executable, "-m", "compileall", "-q", "cnnvit"], checkout, photos)
        for turn in range(options.rounds):
            for side, checkout in sides[:: -1 if turn % 2 else 1]:
                new = Path(scratch, f"{turn}-{side}")
                for name, words in steps(options.only, new, photos):
                    took = seconds(words, checkout, new / "cache")
                    if name:
                        taken[name][side].append(took)
                        print(f"{took:7.2f} s  {name}, in {checkout}", file=sys.stderr)
    print("| Median seconds (least to most) | The other | This | Ratio |\n|---|---:|---:|---:|")
    for name, (theirs, ours) in taken.items():
        cells = (f"{median(own):.2f} ({min(own):.2f} to {max(own):.2f})" for own in (theirs, ours))
        print(f"| {name} | {' | '.join(cells)} | {median(theirs) / median(ours):.1f}× |")


if __name__ == "__main__":
    main()

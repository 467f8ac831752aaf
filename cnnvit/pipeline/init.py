"""`cnnvit init`: a project folder, for people who installed cnnvit without a checkout."""

import shutil
from pathlib import Path

from cnnvit import places

STUDY = Path(__file__).with_name("my-study.yaml")
IGNORED = "/runs/\n/reports/local/\n.ipynb_checkpoints/\n"


def init(folder: Path) -> list[str]:
    """Replaces nothing. Returns what to tell the user."""
    notebooks = sorted((places.SHIPPED / "notebooks").glob("[!.]*.*"))
    copies = {folder / "notebooks" / file.name: file for file in notebooks}
    copies[folder / "params" / STUDY.name] = STUDY
    kept = [str(target.relative_to(folder)) for target in copies if target.exists()]
    for target, source in copies.items():
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text(IGNORED)
    return [
        *([f"Kept as they were: {', '.join(kept)}"] if kept else []),
        f"{folder} has the notebooks, and a study to edit in params/{STUDY.name}. From there:",
        "    cnnvit run demo        # a few minutes, and no download",
        f"    cnnvit run {STUDY.stem}",
    ]

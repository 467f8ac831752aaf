"""The `cnnvit` command's arguments and help."""

import argparse
import re
from pathlib import Path
from typing import Any


def _path(text: str) -> str:
    """On the command line, as in any command, relative paths start at the working folder."""
    return str(Path(text).expanduser().absolute())


def _name_or_path(text: str) -> str:
    return _path(text) if Path(text).expanduser().exists() and Path(text).name != text else text


def _study(text: str) -> str:
    return _path(text) if text.endswith((".yaml", ".yml")) else _name_or_path(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def _cost(text: str) -> int:
    """As the commands print it, or as in 1e6."""
    return _count(f"{float(text.replace(',', '')):.0f}")


def _gpus(text: str) -> int:
    return 0 if text == "0" else _count(text)


def _minutes(text: str) -> int:
    """From each of sbatch's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text) or not text.strip("0:-"):
        raise argparse.ArgumentTypeError(f"must be minutes, H:MM:SS or D-H, not {text!r}")
    days, _, clock = text.rpartition("-")
    parts = list(map(int, clock.split(":")))
    hours, minutes, seconds = [*parts, 0, 0][:3] if days or len(parts) == 3 else [0, *parts, 0][:3]
    total = 1440 * int(days or 0) + 60 * hours + minutes + -(-seconds // 60)
    if total < 2:  # the warning before the end would come at the start
        raise argparse.ArgumentTypeError(f"must be at least 2 minutes, and {text!r} is less")
    return total


def _data(text: str) -> str:
    from cnnvit.study.datasets import NAMES

    return text if text in NAMES else _path(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cnnvit",
        description="Under this budget, on these images, which classifier should I use?",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    texts = {
        "run": "train, evaluate and time what a study lacks, then report",
        "report": "rebuild the report from stored records, without torch or the data",
        "status": "show which runs are done, running, queued or missing, and the time left",
        "match": "find arguments that give one model the others' parameters and MACs",
        "export": "write a model as a folder that predicts and times without cnnvit or torch",
    }
    run, report, status, match, export = (
        commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in texts.items()
    )
    for command in (run, report, status, match, export):
        command.add_argument("study", type=_study, help="a name in params/, or a YAML file")
        command.add_argument("--runs", type=_path, metavar="DIR", help="default: runs/")
    for command in (run, report):
        where = command.add_mutually_exclusive_group()
        where.add_argument("--out", type=_path, metavar="DIR", help="default: reports/local/STUDY/")
        where.add_argument(
            "--publish", action="store_true", help="write report and records to reports/STUDY/"
        )
    other_data: dict[str, Any] = {
        "type": _data,
        "metavar": "PATH",
        "help": "in place of the study's",
    }
    run.add_argument("--data", action="append", default=[], **other_data)
    run.add_argument("--jobs", type=_count, metavar="N", help="runs at once; default: automatic")
    text = "ignore published records, and train anew the runs whose code has changed"
    run.add_argument("--retrain", action="store_true", help=text)
    cluster = run.add_argument_group("on a Slurm cluster")
    cluster.add_argument("--slurm", action="store_true", help="submit the work as jobs, and return")
    cluster.add_argument("--partition", metavar="NAME", help="default: the cluster's")
    cluster.add_argument(
        "--time",
        type=_minutes,
        dest="minutes",
        metavar="TIME",
        help="a job's limit, as for sbatch, after which it is requeued; default: 4:00:00",
    )
    cluster.add_argument("--gpus", type=_gpus, metavar="N", help="for each job; default: 0")
    cluster.add_argument("--cpus", type=_count, metavar="N", help="for each job; default: 1")
    match.add_argument("arch", help="the model to change")
    match.add_argument("free", nargs="+", help="its arguments that may change, such as width depth")
    match.add_argument("--data", **other_data)
    match.add_argument("--to", metavar="ARCH", help="the model to match; default: all the others")
    match.add_argument("--params", type=_cost, metavar="N", help="or match this many parameters")
    match.add_argument("--macs", type=_cost, metavar="N", help="or this many MACs, or both")
    report.add_argument(
        "--timings",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="add another machine's timings, from an export's predict.py",
    )
    export.add_argument("--out", type=Path, metavar="DIR", required=True, help="a new folder")
    export.add_argument("--arch", help="default: the selected model")
    export.add_argument("--seed", type=int, help="default: the best on validation images")
    export.add_argument("--dataset", metavar="NAME", help="if the study has several")
    export.add_argument("--int8", action="store_true", help="the quantised file")
    export.add_argument("--all", action="store_true", help="every run's files, to time elsewhere")
    text = "label images with an exported model, with calibrated confidence"
    predict = commands.add_parser("predict", help=text, description=text, allow_abbrev=False)
    predict.add_argument("folder", type=Path, metavar="DIR", help="made by `cnnvit export`")
    predict.add_argument("images", type=Path, nargs="+", metavar="IMAGE", help="or a folder")
    predict.add_argument("--json", action="store_true", help="print the labels as JSON")
    text = "audit a data set: classes, counts, broken files and leaks between splits"
    data = commands.add_parser("data", help=text, description=text, allow_abbrev=False)
    data.add_argument("path", type=_path, help="class folders, a zip of them, or Parquet files")
    data.add_argument("--json", action="store_true", help="print all findings as JSON")
    text = "copy the notebooks, and a study file to edit, into a folder"
    init = commands.add_parser("init", help=text, description=text, allow_abbrev=False)
    init.add_argument("folder", type=_path, metavar="DIR", help="nothing in it is replaced")
    return parser

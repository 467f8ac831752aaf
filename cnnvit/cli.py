"""The `cnnvit` command. Each subcommand imports what it needs, so that --help is instant."""

import argparse
import json
import signal
import sys
from pathlib import Path
from typing import Any

from cnnvit.errors import Refusal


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


def _data(text: str) -> str:
    from cnnvit.study.datasets import NAMES

    return text if text in NAMES else _path(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cnnvit",
        description="Under this budget, on these images, which classifier should I use?",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    texts = {
        "run": "train, evaluate and time what a study lacks, then report",
        "report": "rebuild the report from stored records, without torch or the data",
        "status": "show which runs are done, running, interrupted or missing, and the time left",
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
    run.add_argument("--retrain", action="store_true", help="ignore published records")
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
    return parser


def _audit(options: argparse.Namespace) -> None:
    from cnnvit.data.audit import audit, describe

    found = audit(Path(options.path))
    print(json.dumps(found, indent=1) if options.json else "\n".join(describe(found)))


def _match(options: argparse.Namespace) -> None:
    from cnnvit.notebook.budgeting import print_match
    from cnnvit.notebook.parameters import read_parameters

    costs = (options.params, options.macs) if options.params or options.macs else None
    if costs and options.to:
        raise Refusal("Give --to, or --params and --macs, but not both.")
    named = {name: getattr(options, name) for name in ("study", "arch", "data", "runs")}
    if not print_match(read_parameters(**named, free=" ".join(options.free)), options.to or costs):
        sys.exit(1)


def _predict(options: argparse.Namespace) -> None:
    from cnnvit.portable import predict

    if status := predict(options.folder, options.images, options.json):
        sys.exit(status)


def _export(options: argparse.Namespace) -> None:
    from cnnvit import places
    from cnnvit.records.store import Store
    from cnnvit.shipping.export import export_all, export_one
    from cnnvit.study.load import load_study

    out, which = options.out.expanduser().absolute(), (options.arch, options.seed, options.int8)
    if options.all and (options.arch or options.seed is not None or options.int8):
        raise Refusal("--all exports every model, seed and runtime: leave out the other choices.")
    common = load_study(options.study), Store(places.runs(options.runs)), out, options.dataset
    print(*(export_all(*common) if options.all else export_one(*common, *which)), sep="\n")
    print(f"Folder: {out}")


def _on_study(options: argparse.Namespace) -> None:
    from cnnvit import places
    from cnnvit.pipeline import view
    from cnnvit.records.store import Store
    from cnnvit.study.load import load_study

    study, store = load_study(options.study), Store(places.runs(options.runs))
    if options.command == "status":
        from cnnvit.pipeline.sharing import share
        from cnnvit.records.status import standings

        rows = standings(store, store.jobs(study))
        running = sum(row.state == "running" for row in rows)
        view.console.print(view.table(rows))
        view.console.print(view.summary(rows, running or len(share(len(rows), {"cpu": 0}))))
        return

    from cnnvit.pipeline.publish import check_publishable, write_report

    if options.command == "run":
        from cnnvit.pipeline.run import find_datasets, run_study

        sources = find_datasets(study, options.data)
        if options.publish:
            check_publishable(study, list(sources))
        run_study(study, sources, store, options.jobs, options.retrain)
    else:
        from cnnvit.shipping.device_timings import take_timings

        for path in options.timings:
            view.console.print(f"Added the timings of {take_timings(study, store, path)}")
    view.console.print("Writing the report")
    answer, page = write_report(study, store, options.out, options.publish)
    view.console.print(f"\n{answer}\n\nReport: {page}")


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as on Ctrl-C
    try:
        commands = {"data": _audit, "match": _match, "export": _export, "predict": _predict}
        commands.get(options.command, _on_study)(options)
    except (Refusal, OSError) as error:
        print(f"cnnvit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("cnnvit: stopped. The same command goes on from here.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())

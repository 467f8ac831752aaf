"""The `cnnvit` command. Each subcommand imports what it needs, so that --help is instant."""

import argparse
import io
import json
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from cnnvit.arguments import make_parser
from cnnvit.errors import Refusal
from cnnvit.pipeline import skip_slow_grammar

if TYPE_CHECKING:
    from cnnvit.records.store import Store
    from cnnvit.study.schema import Study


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
    from cnnvit.deploy.script import predict

    if status := predict(options.folder, options.images, options.json):
        sys.exit(status)


def _export(options: argparse.Namespace) -> None:
    from cnnvit.deploy.folder import export_all, export_one

    out, which = options.out.expanduser().absolute(), (options.arch, options.seed, options.int8)
    if options.all and (options.arch or options.seed is not None or options.int8):
        raise Refusal("--all exports every model, seed and runtime: leave out the other choices.")
    common = *_open(options, follow=True), out, options.dataset
    print(*(export_all(*common) if options.all else export_one(*common, *which)), sep="\n")
    print(f"Folder: {out}")


def _init(options: argparse.Namespace) -> None:
    from cnnvit.pipeline.init import init

    print(*init(Path(options.folder)), sep="\n")


def _status(options: argparse.Namespace) -> None:
    from cnnvit.pipeline.status import print_status

    print_status(*_open(options))


def _run(options: argparse.Namespace) -> None:
    from cnnvit.pipeline.plan import Plan, find_datasets
    from cnnvit.pipeline.run import run_study

    study, store = _open(options)
    given = {key: getattr(options, key) for key in ("partition", "minutes", "gpus", "cpus")}
    asked = {key: value for key, value in given.items() if value is not None}
    if options.slurm:
        if not find_spec("submitit"):
            raise Refusal("--slurm needs submitit: pip install submitit")
        from cnnvit.pipeline.slurm.submit import Resources, check_cluster, submit_study

        check_cluster(store.folder)
    elif asked:
        raise Refusal("--partition, --time, --gpus and --cpus are for a cluster: add --slurm.")
    plan = Plan(study, find_datasets(study, options.data), store, options.retrain)
    if options.publish:
        from cnnvit.pipeline.publish import check_publishable

        check_publishable(study, list(plan.sources))
    if options.slurm:
        resources = Resources(**asked, at_once=options.jobs or Resources.at_once)
        if not submit_study(plan, resources, options.out, options.publish):
            return
    else:
        run_study(plan, options.jobs)
    _write_report(study, store, options)


def _report(options: argparse.Namespace) -> None:
    from cnnvit.deploy.device_timings import take_timings

    study, store = _open(options, follow=True)
    for path in options.timings:
        print(f"Added the timings of {take_timings(study, store, path)}")
    _write_report(study, store, options)


def _open(options: argparse.Namespace, follow: bool = False) -> tuple["Study", "Store"]:
    from cnnvit import places
    from cnnvit.records.store import Store
    from cnnvit.study.load import load_study

    study, store = load_study(options.study), Store(places.runs(options.runs))
    if follow:
        from cnnvit.pipeline.reuse import follow_data

        for line in follow_data(study, store):
            print(line)
    return study, store


def _write_report(study: "Study", store: "Store", options: argparse.Namespace) -> None:
    from cnnvit.pipeline.publish import write_report

    print("Writing the report", flush=True)
    answer, page = write_report(study, store, options.out, options.publish)
    print(f"\n{answer}\n\nReport: {page}")


COMMANDS = {
    "init": _init,
    "run": _run,
    "report": _report,
    "status": _status,
    "match": _match,
    "export": _export,
    "predict": _predict,
    "data": _audit,
}


def main(arguments: list[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    skip_slow_grammar()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as on Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log's encoding may lack σ, or a class's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        COMMANDS[options.command](options)
    except (Refusal, OSError) as error:
        print(f"cnnvit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("cnnvit: stopped. The same command goes on from here.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())

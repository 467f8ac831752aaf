"""The arguments and options that the subcommands share, and how their text is parsed."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from cnnvit import places


def absolute_path(text: str) -> str:
    """On the command line, as in any command, relative paths start at the working folder."""
    return str(Path(text).expanduser().absolute())


def study_name(text: str) -> str:
    is_file = Path(text).name != text and Path(text).expanduser().exists()
    return absolute_path(text) if is_file or text.endswith((".yaml", ".yml")) else text


def data_source(text: str) -> str:
    from cnnvit.study.datasets import NAMES

    return text if text in NAMES else str(places.tidy(Path(absolute_path(text))))


def whole_number(text: str) -> int:
    """As the commands print it, or as in 1e6."""
    return int(f"{float(text.replace(',', '')):.0f}")


def to_minutes(text: str) -> int:
    """From each of sbatch's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text) or not text.strip("0:-"):
        raise BadParameter(f"must be minutes, H:MM:SS or D-H, not {text!r}")
    days, _, clock = text.rpartition("-")
    parts = list(map(int, clock.split(":")))
    hours, minutes, seconds = [*parts, 0, 0][:3] if days or len(parts) == 3 else [0, *parts, 0][:3]
    total = 1440 * int(days or 0) + 60 * hours + minutes + -(-seconds // 60)
    if total < 2:  # the warning before the end would come at the start
        raise BadParameter(f"must be at least 2 minutes, and {text!r} is less")
    return total


def option(value: str, text: str, *names: str, **checks: Any) -> Any:
    return Option(*names, metavar=value, help=text, show_default=False, **checks)


def flag(name: str, text: str) -> Any:
    return Option(name, help=text)


StudyName = Annotated[str, Argument(parser=study_name, help="a name in params/, or a YAML file")]
PathName = Annotated[str, Argument(parser=absolute_path)]
Runs = Annotated[str | None, option("DIR", "default: runs/", parser=absolute_path)]
Out = Annotated[str | None, option("DIR", "default: reports/local/STUDY/", parser=absolute_path)]
Publish = Annotated[bool, flag("--publish", "write report and records to reports/STUDY/")]
Json = Annotated[bool, flag("--json", "print it all as JSON")]
OTHER_DATA = option("PATH", "in place of the study's", parser=data_source)
Image = Annotated[str | None, option("COLUMN", "of a table: the images' names")]
Label = Annotated[str | None, option("COLUMN", "of a table: the labels; or folder, or subfolder")]
Group = Annotated[str | None, option("COLUMN", "whose photos stay in one split; or folder")]
Exclude = Annotated[list[str] | None, option("LABEL", "leave it out; repeat for several")]
Skip = Annotated[bool, flag("--skip-broken", "leave out images that cannot be read")]
RanOn = Annotated[
    str | None, option("PATH", "which it has run on; default: the last", parser=data_source)
]
Quick = Annotated[bool, flag("--quick", "screen the models, and fine-tune none")]
Params = Annotated[int | None, option("N", "a limit on the model, as in 5e6", parser=whole_number)]
FileMib = Annotated[float | None, option("MIB", "a limit on its file")]
Latency = Annotated[float | None, option("MS", "a limit on one prediction here")]
Normal = Annotated[str | None, option("CLASS", "the harmless one, of which most should pass")]
MaxMiss = Annotated[float | None, option("SHARE", "of the others that may pass; default: 0.05")]
Export = Annotated[Path, Argument(help="made by `cnnvit export`")]

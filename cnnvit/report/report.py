"""A study's report as an object: its answer, its what-ifs, and what its notebooks show."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from pydantic import ValidationError

from cnnvit import places
from cnnvit.analysis.collect import collect, collect_once
from cnnvit.analysis.results import timing_table, write_csv
from cnnvit.errors import Refusal, writing
from cnnvit.records.resolved import open_study
from cnnvit.report import advice, notebooks
from cnnvit.report.answer import CRITERIA, answer, in_short
from cnnvit.report.display import Kind, Paragraph, Prose, Table, flat, paragraphs
from cnnvit.report.frames import Unknown
from cnnvit.report.notebooks import Replay, Shown
from cnnvit.report.photos import PhotoFrames
from cnnvit.study.arguments import checked
from cnnvit.study.datasets import CREDITS, TITLES, is_other_data
from cnnvit.study.load import baselines, explain, merge
from cnnvit.study.schema import Study, StudyFile
from cnnvit.study.stages import all_stages

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BESIDE_THE_PAGE = ("mistakes", "suspects")  # the tables that people open and work through
HINT = (
    "Ask for report.tables[name], report.figure(name), report.results or "
    "report.select(weights={...}). report.tables lists the tables."
)


@checked
def load_report(
    study: Study | str | Path,
    runs: str | Path | None = None,
    dataset: str | None = None,
    out: str | Path | None = None,
) -> "Report":
    """Reads and checks a study's records, or refuses with every reason. It needs no torch or data.

    `dataset` keeps one of several data sets. With `out`, `report.show` also saves each figure and
    table in that folder.

    >>> report = cnnvit.load_report("paper")
    >>> report.choice
    'cnn'
    """
    report = Report(collect_once(*open_study(study, runs)), places.in_project(out) if out else None)
    return report if dataset is None else report.on(dataset)


def write_results(study: Path, runs: Path, out: Path) -> str:
    """Writes results.csv and timing.csv, and returns the answer."""
    report = load_report(study, runs)
    with writing(out):
        out.mkdir(exist_ok=True)
        write_csv(report.results, out / "results.csv")
        write_csv(pd.concat(map(timing_table, report.by_dataset)), out / "timing.csv")
    return str(report.answer)


@dataclass(frozen=True, eq=False, repr=False)
class Report(PhotoFrames):
    """What `load_report` returns. Nothing is computed or drawn until it is asked for."""

    out: Path | None = None
    is_part: bool = False  # whether it is about one of several data sets
    _gathered: list[Shown] | None = None  # where `show` puts things while a notebook is replayed
    _replays: dict[tuple[str, str], Replay] = field(default_factory=dict, init=False)

    @property
    def answer(self) -> Prose:
        """What the command prints: the `verdict`, or after a screen what to ship and do next."""
        if not self.study.candidates:
            return self.verdict
        choice = self._choice("answer")
        found = [*advice.shipping(choice), *advice.notes_on_one_line(choice)]
        return Prose([*found, *self.next_steps.paragraphs])

    @property
    def verdict(self) -> Prose:
        """Which model to use, how sure that is and why, for a reader who knows statistics."""
        found = [] if self.is_part else paragraphs(self.study.note or "", "note")[:1]
        if len(self.datasets) == 1:
            return Prose([*found, *answer(self.choices[0])])
        found.append(Paragraph(self.summary, "answer"))
        for name, choice in zip(self.datasets, self.choices, strict=True):
            found += [Paragraph(name, "heading"), *answer(choice)]
        return Prose(found)

    @property
    def summary(self) -> str:
        """The choice in a few words."""
        told = list(map(in_short, self.choices))
        if len(told) == 1:
            return told[0]
        each = "; ".join(f"on {n} it is {t}" for n, t in zip(self.datasets, told, strict=True))
        if len({choice.arch for choice in self.choices}) > 1:
            return f"The choice depends on the data: {each}."
        return f"The choice is the same on every data set: {each}."

    @property
    def data_title(self) -> str:
        name = self._one("data_title").dataset.name
        return TITLES.get(name, name)

    @property
    def credit(self) -> str:
        """Who made the data, where it is built in."""
        return CREDITS.get(self.dataset.name, "")

    @property
    def notes(self) -> list[str]:
        """Where the runs were not all made by the same code or on the same hardware."""
        return list(self._one("notes").notes)

    @property
    def criterion_names(self) -> dict[str, str]:
        return dict(CRITERIA)

    @property
    def colours(self) -> dict[str, str]:
        """Each model's colour in the report's figures, by its label."""
        from cnnvit.report.style import colours_of

        return colours_of(self.study.labels.values())

    @checked
    def on(self, dataset: str) -> "Report":
        """The report on one of the study's data sets.

        >>> cnnvit.load_report("paper").on("cifar100")
        <Report of paper. Choice: CNN>
        """
        if dataset not in self.datasets:
            raise Unknown("data set", dataset, self.datasets)
        if len(self.datasets) == 1:
            return self
        runs = self.by_dataset[self.datasets.index(dataset)]
        return replace(self, by_dataset=[runs], is_part=True)

    @checked
    def select(self, **keys: Any) -> "Report":
        """The report under other `selection` keys, which merge as they do under `extends`.

        >>> cnnvit.load_report("paper").select(weights={"noise": 0.6, "latency": 0}).choice
        'vit'
        """
        study, rule = self.study, self.study.selection
        own = rule.model_dump(exclude_unset=True)
        if keys.get("weights"):  # these may be the default ones
            own["weights"] = rule.weights.used
        try:
            merged = merge(own, keys, ("selection",))
            changed = Study.model_validate(dict(study) | {"selection": merged})
        except ValidationError as error:
            raise Refusal(explain(error, "select: ", StudyFile)) from None
        if set(all_stages(changed)) - set(all_stages(study)):
            raise Refusal(
                "select: these runs lack the scores under corruptions that this choice needs. Put "
                "the keys under `selection` in a study file, and `cnnvit run` it."
            )
        under = [runs.under(changed.selection) for runs in self.by_dataset]
        return Report(under, is_part=self.is_part)

    @property
    def tiers(self) -> dict[str, "Report"]:
        """A report on each tier's models; empty unless the study has several tiers."""
        return {name: Report([tier.runs]) for name, tier in self._choice("tiers").tiers.items()}

    @property
    def unscaled(self) -> "Report":
        """The report with calibration scored before temperature scaling, as publications do."""
        return Report([runs.changed(unscaled=True) for runs in self.by_dataset])

    def is_data_of(self, study: Study) -> bool:
        """Whether these are the images that a study names, and not others in their place."""
        if study.path != self.study.path and study.data != self.study.data:
            return False
        return self.dataset.name in study.data or not is_other_data(study, [self.dataset])

    @property
    def baselines(self) -> list[tuple[Study, "Report | None"]]:
        """The baseline, then its own, each with its report if it has one on these test images."""
        runs, found = self._one("baselines"), []
        images = runs.dataset.digest, runs.data.split_digest
        for study in baselines(self.study):
            report = None
            with suppress(Refusal):
                for other in collect(*open_study(study, runs.store.folder)):
                    if (other.dataset.digest, other.data.split_digest) == images:
                        report = Report([other])
            found.append((study, report))
        return found

    def say(self, text: str, kind: Kind = "plain") -> None:
        """Shows sentences in a notebook, and so on the page. "question" starts a section there."""
        from IPython.display import display

        for paragraph in paragraphs(text, kind) if self._gathered is None else ():
            display(paragraph, metadata={"section": text} if kind == "question" else None)

    def show(
        self, thing: "pd.DataFrame | Figure", name: str, caption: str = "", **how: Any
    ) -> None:
        """Shows a table or a figure over its caption, and saves it by this name under `out`.

        A table takes `floats` (as ".2f"), `formats` by column, `folded`, and the most `rows`.
        """
        dataset = self.datasets[0] if self.is_part else ""
        stem = notebooks.file_stem(name, dataset)
        if isinstance(thing, pd.DataFrame):
            if self._gathered is None:
                self._show_table(Table(flat(thing), caption, **how), name, stem)
            else:
                self._gathered.append(Shown("table", name, dataset, flat(thing)))
            return

        from cnnvit.report.style import keep_text

        keep_text(thing)
        thing.set_label(name)
        if self._gathered is None:
            self._show_figure(thing, caption, stem)
        else:
            self._gathered.append(Shown("figure", name, dataset, thing))

    def _show_table(self, table: Table, name: str, stem: str) -> None:
        from IPython.display import display

        if table.rows:
            display(table)
        if self.out:
            with writing(self.out):
                table.save(self.out if name in BESIDE_THE_PAGE else self.out / "tables", stem)

    def _show_figure(self, figure: "Figure", caption: str, stem: str) -> None:
        from IPython.display import Image, display

        from cnnvit.report.style import png, save_pdf

        picture, width = png(figure), round(100 * figure.get_figwidth())
        shown = Image(picture, width=width, alt=caption or figure.get_label())
        display(shown, Paragraph(caption, "caption"))
        if self.out:
            with writing(self.out):
                (self.out / "figures").mkdir(parents=True, exist_ok=True)
                (self.out / f"figures/{stem}.png").write_bytes(picture)
                save_pdf(figure, self.out / f"figures/{stem}.pdf")

    @property
    def tables(self) -> "Tables":
        """The shipped notebooks' tables by name. Several data sets get a Data column."""
        return Tables(self)

    @checked
    def figure(self, name: str):  # type: ignore[no-untyped-def]  # or matplotlib would load now
        """One of the shipped notebooks' figures, as a new Matplotlib Figure to restyle.

        >>> figure = cnnvit.load_report("paper").figure("accuracy")
        >>> figure.axes[0].get_title()
        'Clean top-1 (%)'
        """
        first, *_ = self._find("figure", name)
        if first.dataset:
            self._one(f"figure({name!r})")
        return first.thing

    def _shown(self, kind: str, name: str | None = None) -> Iterator[list[Shown]]:
        """For each notebook that may show a thing of this name, what it does show."""
        own = notebooks.shipped_notebooks(self.study, [runs.dataset for runs in self.by_dataset])
        for notebook in dict.fromkeys([*own, *notebooks.COMPARING, "gallery"]):
            if not notebooks.may_show(notebook, kind, name):
                continue
            found: list[Shown] = []
            is_for_each = "dataset" in notebooks.parameters_of(notebook)
            for dataset in self.datasets if is_for_each else [""]:
                replay = self._replay(notebook, dataset)
                found += replay.shown if kind == "table" else replay.figures(name)
            yield found

    def _replay(self, notebook: str, dataset: str) -> Replay:
        if (notebook, dataset) not in self._replays:
            replay = Replay(notebook)
            report = replace(self, _gathered=replay.shown)
            replay.run(report.on(dataset) if dataset else report)
            self._replays[notebook, dataset] = replay
        return self._replays[notebook, dataset]

    def _names(self, kind: str) -> list[str]:
        return list(dict.fromkeys(each.name for found in self._shown(kind) for each in found))

    def _find(self, kind: str, name: str) -> list[Shown]:
        """One for each data set."""
        for shown in self._shown(kind, name):
            found = [each for each in shown if each.name == name]
            if found:
                return found
        raise Unknown(kind, name, self._names(kind))

    def __repr__(self) -> str:
        choices = "; ".join(dict.fromkeys(map(in_short, self.choices)))
        return f"<Report of {self.study.name}. Choice: {choices}>"

    def _repr_html_(self) -> str:
        title = Paragraph(self.study.title or self.study.name, "heading")
        return Prose([title, *self.answer.paragraphs, Paragraph(HINT, "caption")])._repr_html_()


@dataclass(frozen=True, eq=False)
class Tables(Mapping[str, pd.DataFrame]):
    report: Report

    def __getitem__(self, name: str) -> pd.DataFrame:
        found = self.report._find("table", name)
        if len(self.report.datasets) == 1 or not found[0].dataset:
            return found[0].thing.copy()
        together = pd.concat({each.dataset: each.thing for each in found}, names=["Data"])
        return together.reset_index("Data").reset_index(drop=True)

    def __contains__(self, name: object) -> bool:
        shown = self.report._shown("table", str(name))
        return any(each.name == name for found in shown for each in found)

    def __iter__(self) -> Iterator[str]:
        return iter(self.report._names("table"))

    def __len__(self) -> int:
        return len(self.report._names("table"))

    def __repr__(self) -> str:
        return f"<Tables: {', '.join(self)}>"

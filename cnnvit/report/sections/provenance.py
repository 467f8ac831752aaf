"""What made the runs, and what they cannot show."""

from collections.abc import Iterator

import pandas as pd

from cnnvit.analysis.evidence import Record
from cnnvit.analysis.findings import Findings
from cnnvit.errors import counted
from cnnvit.records.timings import setting
from cnnvit.report.blocks import Block, Prose, Table
from cnnvit.report.words import listing, settings, where
from cnnvit.study.datasets import CREDITS
from cnnvit.study.schema import FEATURE_KEYS, PAIR_KEYS

MOST_PAIRS = 20


def provenance(findings: Findings) -> Iterator[Block]:
    evidence, rows = findings.evidence, []
    data, recipe = evidence.data, evidence.study.recipe
    yield Prose(
        f"Data: {data.name}, in {len(data.classes)} classes (pixel digest "
        f"{evidence.dataset.digest[:12]}). {CREDITS.get(data.name, '')}".strip()
    )
    counts = pd.DataFrame(data.counts.items(), columns=["Split", "Images"])
    yield Table("images", "The same for every model and seed.", counts, formats={"Images": ","})
    if evidence.dataset.notes:
        yield Prose(" ".join(evidence.dataset.notes))
    if data.broken:
        yield Prose(f"Left out, as unreadable: {listing(data.broken)}.", "note")
    if pairs := [(first, copy) for first, *copies in evidence.dataset.leaks for copy in copies]:
        caption = "Copies of one picture in the data's own splits, which flatter the scores."
        if len(pairs) > MOST_PAIRS:
            caption += f" The first {MOST_PAIRS} of {len(pairs):,}: the table's CSV file has all."
        table = pd.DataFrame(pairs, columns=["Image", "Its copy"])
        yield Table("leaks", caption, table, most_rows=MOST_PAIRS)
    specs = {arch: runs[0].job.spec for arch, runs in evidence.records.items()}
    own = {arch: spec.recipe for arch, spec in specs.items() if spec.head != "frozen"}
    varied = {key for each in own.values() for key, value in each if value != getattr(recipe, key)}
    which = {"exclude": varied} if own else {"include": FEATURE_KEYS - PAIR_KEYS}
    yield Prose(f"Recipe: {settings(recipe, **which)}.")
    for arch, records in evidence.records.items():
        if varied and arch in own:
            yield Prose(f"{evidence.label(arch)}: {settings(own[arch], include=varied)}.", "item")
        if weights := records[0].job.spec.weights:
            found = {a.pretrained for r in records for a in r.attempts if a.pretrained}
            yield Prose(
                f"{evidence.label(arch)} started from the weights {weights[:40]} (tensor digest "
                f"{listing(digest[:12] for digest in sorted(found))}), with a "
                f"{'fitted' if specs[arch].head else 'new'} head."
                + _fed(records[0])
                * (arch in evidence.study.self_normalised)
            )
    if any(run.completion.log_prior for run in evidence.all_records):
        yield Prose(
            "The classes are uneven, so training made up for that, and an answer is the class that "
            "fits best when all count alike. Its confidence is for the classes' real frequencies."
        )
    for note in evidence.notes:
        yield Prose(note, "note")
    for record in evidence.all_records:
        told = [
            (
                a.commit or "unknown",
                a.code.fingerprint[:8],
                a.versions["torch"],
                a.precision + ", compiled" * a.compiled,
                a.hardware,
            )
            for a in record.attempts
        ]
        distinct = ["; ".join(map(str, dict.fromkeys(each))) for each in zip(*told, strict=True)]
        run = evidence.label(record.job.arch), record.job.seed, record.completion.id
        rows.append([*run, len(record.attempts), *distinct])
    made_by = ["Commit", "Source", "torch", "Precision", "Hardware"]
    table = pd.DataFrame(rows, columns=["Model", "Seed", "Run id", "Attempts", *made_by])
    caption = "Every record's checksums were verified. Source is the training code's fingerprint."
    yield Table("provenance", caption, table)


def _fed(record: Record) -> str:
    if not (own := record.completion.normalisation):
        return ""
    mean, std = (", ".join(f"{value:g}" for value in values) for values in (own.mean, own.std))
    return (
        f" It was fed its checkpoint's own mean ({mean}) and deviation ({std}), not the recipe's."
    )


def limits(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    study, epochs = evidence.study, evidence.study.recipe.epochs
    shared = len({run.job.spec.recipe for run in evidence.all_records}) == 1
    differing = "Equal budgets leave other differences in place"
    if not (study.budget and findings.is_matched):
        differing = "The models can differ in more than size"
    texts = [
        f"The result is about these networks under {'one recipe' if shared else 'these recipes'}, "
        f"not about their families. {differing}, such as normalisation, initial weights and "
        "dropout, and what the recipe fixes may suit one model better than another.",
        f"The intervals rest on {counted(len(study.seeds), 'seed')} and on one split of one data "
        f"set{', with a group as their unit' * (evidence.groups() is not None)}. They say nothing "
        "about other images.",
        "Added noise and corruptions are synthetic. Real cameras and scenes fail in other ways.",
        "The weights of the score are a matter of judgement, and yours may differ."
        if findings.is_weighted
        else "Balanced accuracy counts every class alike, and leaves out noise and calibration. "
        "Your costs may differ.",
    ]
    if evidence.screening:
        texts.append(
            "The screen ranks frozen models. One that it dropped might have done better once "
            "fine-tuned, and the winner's cross-validated figure is slightly optimistic."
        )
    if last := sum(run.completion.best_epoch == epochs for run in evidence.all_records):
        texts.append(
            f"In {last} of {counted(len(evidence.all_records), 'run')} the last epoch was the "
            "best, so longer training may change the ranking."
        )
    if study.search:
        texts.append(
            f"The search had {counted(len(study.trials), 'trial')} a model, of one seed each. That "
            "seed is also a run of the study, so its validation figures are slightly optimistic. "
            "The intervals leave out that another search might choose otherwise."
        )
    if evidence.timed:
        whose = "The score's latency" if findings.is_weighted else "Latency"
        texts.append(
            f"{whose} holds {where(setting(evidence.timed))}, and its interval covers "
            "one sitting there. Another runtime or device can change the ratio severalfold."
        )
    if study.selection.split == "test":
        texts.append(
            "The choice is made on test images, so the winner's test figures are slightly "
            "optimistic. No checkpoint, temperature or threshold was chosen on them."
        )
    for text in texts:
        yield Prose(text, "item")

"""The recommendation, on made-up answers in real records, and everything that repeats it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import run_cells, variant, write_study
from sklearn.metrics import balanced_accuracy_score
from test_report import blocks, recast, text, weighted

from cnnvit import metrics
from cnnvit.analysis.collect import collect
from cnnvit.analysis.findings import Findings
from cnnvit.report.blocks import Plot, Prose, Section, Table, markdown_text
from cnnvit.report.card import model_card
from cnnvit.report.report import Report
from cnnvit.report.sections import accuracy, answer, choice, deployment, provenance
from cnnvit.report.verdict import recommendation
from cnnvit.study.load import load_study
from cnnvit.study.schema import Budget, Weights

EVEN, RARE = np.arange(400) % 2, (np.arange(400) % 20 == 0).astype(int)


@pytest.fixture(scope="module")
def real(study, trained):
    return collect(study, trained)[0]


def wrong(count, labels=EVEN, start=0):
    """The labels, with this many of them swapped."""
    places = np.arange(len(labels)) - start
    return np.where((places >= 0) & (places < count), 1 - labels, labels)


def staged(real, models, labels=EVEN, ms=None, busy=0, budget=None, **selection):
    """`models` maps each arch to its size and its answers: one row for both seeds, or one each."""
    evidence = recast(real, dict.fromkeys(models, "cnn"), **selection)
    full = [key for key in evidence.labels if key[1] in ("clean", "noise")]

    def record(run, size, answers):
        own = metrics.per_image(3 * np.eye(10)[answers], labels) | {"correct": answers == labels}
        scores = {key: own if key[1:] in full else old for key, old in run.scores.items()}
        done = run.completion.model_copy(update={"params": size, "macs": 10 * size})
        return replace(run, scores=scores, completion=done)

    records = {
        arch: [
            record(run, size, row)
            for run, row in zip(
                evidence.records[arch], np.broadcast_to(answers, (2, len(labels))), strict=True
            )
        ]
        for arch, (size, answers) in models.items()
    }

    def timed(arch, timing):
        samples = ((ms or {}).get(arch, 1.0),) * 5
        return timing.model_copy(update={"samples_ms": samples, "busy_cores": busy})

    timings = [{a: [timed(a, t) for t in own] for a, own in o.items()} for o in evidence.timings]
    return replace(
        evidence,
        study=evidence.study.model_copy(update={"budget": budget}),
        records=records,
        labels=evidence.labels | dict.fromkeys(full, labels),
        timings=timings,
    )


def told(evidence):
    arch, paragraphs = recommendation(Findings(evidence))
    return arch, " ".join(paragraphs)


UNEQUAL = {"big": (9000, wrong(20)), "small": (100, wrong(80)), "dead": (1, 0 * EVEN)}
CLOSE = {"big": (9000, wrong(20)), "small": (100, wrong(24, start=100))}


def test_accuracy_chooses_among_unequal_models_unless_the_study_sets_weights(real):
    arch, words = told(staged(real, UNEQUAL))
    assert arch == "big" and words.startswith(
        "Choose big. Its lead is too large to be luck. In balanced accuracy on validation"
    )
    assert told(weighted(staged(real, UNEQUAL)))[0] == "small"
    assert told(staged(real, UNEQUAL, max_params=8000))[0] == "small"


def test_a_budget_brings_the_score_only_if_it_matches_the_models(real):
    def chosen(size):
        models = {"a": (size, wrong(20)), "b": (1000, wrong(60))}
        return told(staged(real, models, ms={"a": 9}, budget=Budget(tolerance=1)))

    assert chosen(1100)[0] == "b"
    assert chosen(1900)[0] == "a" and "do not count as a matched budget" in chosen(1900)[1]


@pytest.mark.parametrize(
    ("ms", "busy", "arch", "why"),
    [
        ({"big": 0.9}, 0, "small", "the cheapest by multiply-accumulates (1,000 an image)"),
        ({"big": 0.5}, 0, "big", "the cheapest by measured latency (0.5 ms)"),
        ({"big": 0.5}, 1, "small", "too noisy to rank"),
    ],
)
def test_a_tie_is_named_and_goes_to_the_cheapest(real, ms, busy, arch, why):
    chosen, words = told(staged(real, CLOSE, ms=ms, busy=busy))
    assert chosen == arch and why in words
    assert words.startswith(f"It is a tie between big and small. Take {arch}, ")
    assert ("taking small may cost up to 4.3 points" in words) == (arch == "small")


def test_no_accuracy_is_given_up_for_a_saving_of_nothing(real):
    assert told(staged(real, CLOSE | {"small": (8990, CLOSE["small"][1])}))[0] == "big"


def test_a_model_far_behind_is_not_taken_because_two_seeds_prove_nothing(real):
    unsteady = [wrong(100), wrong(170)]
    arch, words = told(staged(real, {"big": (9000, wrong(20)), "small": (100, unsteady)}))
    assert arch == "big" and "not proven" in words and "too far behind to take: small" in words


def test_a_score_that_leads_by_noisy_timings_alone_is_a_tie(real):
    models = {"a": (100, wrong(20)), "b": (100, wrong(40))}
    for busy, start in ((0, "Choose b."), (1, "It is a tie between b and a. Take b,")):
        assert told(weighted(staged(real, models, ms={"a": 9}, busy=busy)))[1].startswith(start)


def test_a_model_that_finds_the_rare_class_beats_one_with_a_higher_top1(real):
    finder = np.where(np.arange(400) % 10 == 1, 1, RARE)
    timid = np.where(np.arange(400) < 100, RARE, 0)
    assert (timid == RARE).mean() > (finder == RARE).mean()
    evidence = staged(real, {"timid": (1, timid), "finder": (9, finder)}, RARE)
    assert told(evidence)[0] == "finder"
    assert Findings(evidence).by_seed("balanced_top1").at[0, "timid"] == pytest.approx(
        balanced_accuracy_score(RARE, timid)
    )


@pytest.mark.parametrize(
    "rule", [{}, {"weights": Weights(params=1)}, {"budget": Budget(tolerance=0)}]
)
def test_a_majority_predictor_is_never_recommended_and_the_baseline_is_shown(real, rule):
    evidence = staged(real, {"net": (1, 0 * RARE)}, RARE, **rule)
    arch, words = told(evidence)
    assert arch is None and words.startswith("No model is shown to do better than guessing, so")
    sections = choice.score, choice.flips, choice.acceptability, choice.pareto, deployment.verdicts
    made = blocks(evidence, answer.answer, accuracy.accuracy, *sections)
    assert "always naming the largest gets 95.00%" in text(made)
    found = {(type(b), b.name): b for b in made if not isinstance(b, Prose)}
    row = found[Table, "accuracy"].data.iloc[0]
    assert row[["Majority baseline (%)", "Balanced top-1 (%)"]].tolist() == pytest.approx([95, 50])
    lines = [axis.lines[-1].get_xdata()[0] for axis in found[Plot, "accuracy"].figure.axes[:3]]
    assert lines == pytest.approx([95, 50, 95])
    assert set(found[Table, "verdicts"].data["Choice"]) == {"none"}
    card = model_card(evidence, evidence.records["net"][0], "onnx")
    assert "none is recommended" in card and "Top-1 of the majority baseline" in card


def test_the_first_picture_has_each_models_balanced_accuracy_and_says_who_is_chosen(real):
    (axis,) = Report([Findings(staged(real, UNEQUAL))]).figure("answer").axes
    names = [label.get_text() for label in axis.get_yticklabels()]
    assert names == ["big (chosen)", "small", "dead (excluded)"]
    assert axis.containers[0].datavalues == pytest.approx([95, 80, 50])


def test_the_answer_says_where_an_eligible_rival_does_better(real):
    models = {"a": (100, wrong(20)), "b": (100, wrong(80))}
    but = "a gets 95.0% of the test images right. But b does better"
    assert but in text(blocks(staged(real, models, ms={"a": 9}), answer.answer))
    for limit, busy, named in ((None, 0, True), (None, 1, False), (150, 0, False)):
        larger = staged(
            real, models | {"b": (200, wrong(80))}, ms={"a": 9}, busy=busy, max_params=limit
        )
        assert ("in speed" in text(blocks(larger, answer.answer))) == named


def test_even_classes_get_no_baseline(real):
    assert "baseline" not in text(blocks(real, answer.answer))


def sliders(evidence, monkeypatch):
    """The explorer's controls by their descriptions, and each drawing that it has made."""
    names, shown = run_cells("explore", Report([Findings(evidence)]), monkeypatch)
    shown[:] = [each for each in shown if isinstance(each, Section)]
    return {control.description: control for control in names["controls"].values()}, shown


@pytest.mark.parametrize("scored", [False, True])
@pytest.mark.parametrize("models", [UNEQUAL, CLOSE])
def test_every_door_gives_the_same_verdict(real, monkeypatch, models, scored):
    evidence = weighted(staged(real, models)) if scored else staged(real, models)
    arch, (words,) = recommendation(Findings(evidence))
    _, (explored,) = sliders(evidence, monkeypatch)
    for made in (blocks(evidence, answer.answer), blocks(evidence, choice.score), explored.blocks):
        assert [b.text for b in made if getattr(b, "kind", "") == "answer"] == [words]
    (table,) = blocks(evidence, deployment.verdicts)
    cell = table.data["Choice"][0]
    assert cell.startswith(arch) and ("tie" in cell) == ("It is a tie" in words)
    for own, (run, _) in evidence.records.items():
        card = model_card(evidence, run, "onnx")
        assert markdown_text(words) in card and ("not the study's choice" in card) == (own != arch)


def test_the_sliders_change_the_rule_and_never_pick_a_guesser(real, monkeypatch):
    controls, drawn = sliders(staged(real, UNEQUAL), monkeypatch)
    for name, value, start in (
        (
            "params",
            1,
            "Choose small. Its lead is too large to be luck. Weighing clean accuracy and size",
        ),
        ("params", 0, "Choose big. Its lead is too large to be luck. In balanced"),
        ("max_params", 500, "Choose small, the only"),
        ("max_params", 50, "No model is eligible"),
    ):
        controls[name].value = value
        assert str(drawn[-1]).startswith(start)


@pytest.mark.parametrize(
    ("keys", "own"),
    [
        ("extends: demo\nbudget: null", False),
        ("extends: photos", False),
        ("extends: lightweight", False),
        ("extends: demo\nbudget: null\nselection: {weights: {clean: 0.45}}", True),
        ("extends: base.yaml\nbudget: null", True),
        ("extends: base.yaml\nselection: {weights: null}", False),
    ],
)
def test_only_weights_that_a_user_wrote_are_the_studys_own(tmp_path, keys, own):
    write_study(tmp_path, "extends: demo\nselection: {weights: {noise: 0.2}}", "base")
    assert load_study(write_study(tmp_path, keys)).selection.has_weights == own


def test_own_weights_merge_with_the_published_ones(tmp_path):
    rule = variant(tmp_path, "selection: {weights: {corruption: 0.2, noise: 0}}").selection
    assert rule.weights == Weights(
        clean=0.45, corruption=0.2, calibration=0.15, latency=0.1, params=0.1
    )


def test_the_report_names_a_checkpoints_own_mean_and_deviation(real):
    pair = SimpleNamespace(mean=(0.485, 0.456, 0.406), std=(0.2, 0.2, 0.2))

    def pretrained(run):
        job = replace(run.job, spec=run.job.spec.model_copy(update={"weights": "w.pt"}))
        attempts = [a.model_copy(update={"pretrained": "0f"}) for a in run.completion.attempts]
        done = run.completion.model_copy(update={"normalisation": pair, "attempts": attempts})
        return replace(run, job=job, completion=done)

    records = {arch: list(map(pretrained, runs)) for arch, runs in real.records.items()}
    study = real.study.model_copy(update={"self_normalised": {"vit"}})
    words = text(blocks(replace(real, study=study, records=records), provenance.provenance))
    assert words.count("own mean (0.485, 0.456, 0.406) and deviation (0.2, 0.2, 0.2)") == 1


def test_names_and_leaks_come_from_the_data_as_it_is_now(real, tmp_path):
    leaks = tuple((f"train/=<b>{n}.png", f"test/{n}.png") for n in range(30))
    now = {"class_names": tuple("abcdefghij"), "leaks": leaks, "broken": ("x.png",)}
    evidence = replace(real, dataset=real.dataset.model_copy(update=now))
    assert (evidence.data.classes, evidence.data.broken) == (now["class_names"], ("x.png",))
    card = model_card(evidence, evidence.records["cnn"][0], "onnx")
    for words in (text(blocks(evidence, answer.answer)), card):
        assert "The scores are flattered: 30 pictures" in words
    assert "<b>" not in card and "flattered" not in text(blocks(real, answer.answer))
    (table,) = (b for b in blocks(evidence, provenance.provenance) if getattr(b, "most_rows", 0))
    assert table._repr_html_().count("&lt;b&gt;") == 20
    Section([table]).save(tmp_path)
    assert list(pd.read_csv(tmp_path / "tables/leaks.csv").itertuples(False, None)) == list(leaks)

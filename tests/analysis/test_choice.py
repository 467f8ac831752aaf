"""The recommendation, on made-up answers in real records, and everything that repeats it."""

from dataclasses import replace

import nbformat
import numpy as np
import pytest
from helpers import ROOT, variant, write_study
from report_inputs import (
    EVEN,
    RARE,
    answer_of,
    run_notebook,
    said,
    staged,
    weighted,
    with_data,
    with_dataset,
    with_study,
    wrong,
)

import cnnvit
from cnnvit.analysis.collect import collect
from cnnvit.report.answer import recommendation
from cnnvit.report.card import model_card
from cnnvit.report.display import Prose, markdown_text
from cnnvit.report.report import Report
from cnnvit.study.load import load_study
from cnnvit.study.schema import Budget, Reference, Weights

UNEQUAL = {"big": (9000, wrong(20)), "small": (100, wrong(80)), "dead": (1, 0 * EVEN)}
CLOSE = {"big": (9000, wrong(20)), "small": (100, wrong(24, start=100))}


@pytest.fixture(scope="module")
def real(study, trained):
    return collect(study, trained)[0]


def card_of(runs, arch):
    return model_card(runs, runs.records[arch][0], "onnx")


def test_accuracy_chooses_among_unequal_models_unless_the_study_sets_weights(real):
    arch, words = answer_of(staged(real, UNEQUAL))
    assert arch == "big" and words.startswith(
        "Choose big. Its lead is too large to be luck. In balanced accuracy"
    )
    assert answer_of(weighted(staged(real, UNEQUAL)))[0] == "small"
    assert answer_of(staged(real, UNEQUAL, max_params=8000))[0] == "small"


def test_a_budget_brings_the_score_only_if_it_matches_the_models(real):
    def chosen(size):
        models = {"a": (size, wrong(20)), "b": (1000, wrong(60))}
        return answer_of(staged(real, models, ms={"a": 9}, budget=Budget(tolerance=1)))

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
    chosen, words = answer_of(staged(real, CLOSE, ms=ms, busy=busy))
    assert chosen == arch and why in words
    assert words.startswith(f"It is a tie between big and small. Take {arch}, ")
    assert ("taking small may cost up to 4.3 points" in words) == (arch == "small")


def test_no_accuracy_is_given_up_for_a_saving_of_nothing(real):
    assert answer_of(staged(real, CLOSE | {"small": (8990, CLOSE["small"][1])}))[0] == "big"


def test_a_model_far_behind_is_not_taken_because_two_seeds_prove_nothing(real):
    unsteady = [wrong(100), wrong(170)]
    arch, words = answer_of(staged(real, {"big": (9000, wrong(20)), "small": (100, unsteady)}))
    assert arch == "big" and "not proven" in words and "too far behind to take: small" in words


def test_a_score_that_leads_by_noisy_timings_alone_is_a_tie(real):
    models = {"a": (100, wrong(20)), "b": (100, wrong(40))}
    for busy, start in ((0, "Choose b."), (1, "It is a tie between b and a. Take b,")):
        assert answer_of(weighted(staged(real, models, ms={"a": 9}, busy=busy)))[1].startswith(
            start
        )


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


def test_the_most_accurate_is_taken_where_the_study_says_so_and_the_cheapest_is_named(real):
    arch, words = answer_of(staged(real, CLOSE, ties="most-accurate"))
    assert arch == "big" and "add --arch small to `cnnvit export`" in words
    draw = {"first": (9000, wrong(20)), "second": (100, wrong(20, start=100))}
    assert answer_of(staged(real, draw, ties="most-accurate"))[0] == "first"
    assert "--arch" not in answer_of(staged(real, UNEQUAL, ties="most-accurate"))[1]


def test_a_model_that_is_right_less_often_than_the_largest_class_is_not_called_ready(real):
    finder = np.where(np.arange(400) % 10 == 1, 1, RARE)  # all 20 rare images, and 40 of the 380
    timid = np.where(np.arange(400) < 100, RARE, 0)
    runs = staged(real, {"timid": (1, timid), "finder": (9, finder)}, RARE)
    arch, words = answer_of(runs)
    assert arch == "finder" and words.startswith("No model is ready to label images on its own.")
    assert (
        'right on 90.0% of the test images, and always answering "0" would be right on 95.0%'
        in words
    )
    assert 'flags 100% of those that are not "0", along with 11% of those that are' in words
    assert "No model is ready" in card_of(runs, "finder")
    assert answer_of(staged(real, {"good": (1, RARE)}, RARE))[1].startswith("Choose good")


@pytest.mark.parametrize(
    "rule", [{}, {"weights": Weights(params=1)}, {"budget": Budget(tolerance=0)}]
)
def test_a_majority_predictor_is_never_recommended_and_the_baseline_is_shown(real, rule):
    runs = staged(real, {"net": (1, 0 * RARE)}, RARE, **rule)
    arch, words = answer_of(runs)
    assert arch is None and words.startswith("No model is shown to do better than guessing, so")
    report = Report([runs])
    row = report.tables["accuracy"].iloc[0]
    assert row[["Majority baseline (%)", "Balanced top-1 (%)"]].tolist() == pytest.approx([95, 50])
    assert set(report.tables["verdicts"]["Choice"]) == {"none"}
    card = card_of(runs, "net")
    assert "none is recommended" in card and "Top-1 of the majority baseline" in card


def test_the_first_picture_has_each_models_balanced_accuracy_and_says_who_is_chosen(real):
    (ax,) = Report([staged(real, UNEQUAL)]).figure("answer").axes
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert names == ["big (chosen)", "small", "dead (excluded)"]
    assert [line.get_xdata()[0] for line in ax.lines] == pytest.approx([95, 80, 50])


def test_the_answer_says_where_an_eligible_rival_does_better(real):
    models = {"a": (100, wrong(20)), "b": (200, wrong(80))}
    for limit, busy, named in ((None, 0, True), (None, 1, False), (150, 0, False)):
        words = answer_of(staged(real, models, ms={"a": 9}, busy=busy, max_params=limit))[1]
        assert "a gets 95.0% of the 400 test images right" in words
        assert ("But b does better in speed" in words) == named


def test_a_tie_whose_interval_leaves_out_zero_says_why():
    report = cnnvit.load_report("frontier")
    assert report.interval("score", "cnn", "vit").low > 0
    assert "It is a tie" in str(report.answer) and "may be chance" in str(report.answer)


def test_no_interval_leaves_what_is_possible(real):
    runs = staged(real, {"a": (1, [[0, 1], [1, 0]]), "b": (1, [0, 0])}, np.array([0, 1]))
    points = Report([runs]).differences.query("measure in ('clean', 'noise')")
    assert points[["Low", "High"]].to_numpy().tolist() == [[-100, 100]] * 2


def explorer(report):
    """Its controls by their descriptions, and a call that gives the newest answer."""
    names, shown = run_notebook("explore", report)
    return names["controls"], lambda: [each for each in shown if isinstance(each, Prose)][-1]


@pytest.mark.parametrize("scored", [False, True])
@pytest.mark.parametrize("models", [UNEQUAL, CLOSE])
def test_every_door_gives_the_same_verdict(real, models, scored):
    runs = weighted(staged(real, models)) if scored else staged(real, models)
    report, (arch, (words, *_)) = Report([runs]), recommendation(runs)
    assert report.choice == arch and words in str(report.answer)
    assert words in str(explorer(report)[1]())
    cell = report.tables["verdicts"]["Choice"][0]
    assert cell.startswith(arch) and ("tie" in cell) == ("It is a tie" in words)
    for own in models:
        card = card_of(runs, own)
        assert markdown_text(words) in card and ("not the study's choice" in card) == (own != arch)


def test_the_sliders_change_the_rule_and_never_pick_a_guesser(real):
    controls, newest = explorer(Report([staged(real, UNEQUAL)]))
    for name, value, words in (
        (
            "params",
            0.5,
            "Choose small. Its lead is too large to be luck. Weighing clean accuracy and",
        ),
        ("params", 0, "Choose big. Its lead is too large to be luck. In balanced"),
        ("max_params", 500, "Choose small, the only"),
        ("max_params", 50, "No model is eligible"),
    ):
        controls[name].value = value
        assert words in str(newest())


def test_a_slider_flips_the_choice_where_the_page_says():
    report = cnnvit.load_report("paper")
    flip = report.tables["flips"].set_index("Criterion").at["noisy accuracy", "Flips at"]
    controls, newest = explorer(report)
    for step, leader in ((-0.002, "CNN"), (0.002, "ViT")):
        controls["noise"].value = flip + step
        assert f"and size, {leader} scores" in str(newest())
    assert controls["clean"].value == pytest.approx(0.45 / 0.8 * (1 - flip - 0.002))
    for value in (1, 0.2):
        controls["noise"].value = value
    assert controls["clean"].value == pytest.approx(0.45) and "Choose CNN" in str(newest())


def test_the_whole_select_notebook_follows_weights_that_a_reader_types():
    cells = nbformat.read(ROOT / "notebooks/select.ipynb", 4).cells
    names = {"cnnvit": cnnvit, "report": cnnvit.load_report("paper")}
    for cell in cells:
        if cell.id == "weights":
            cell.source = "weights = pd.Series({'clean': 0.2, 'noise': 0.8})"
        if cell.cell_type == "code" and not any(
            tag.startswith(("load", "figure")) for tag in cell.metadata.get("tags", ())
        ):
            exec(cell.source, names)
    assert names["parts"][""].index[0] == names["wins"].iloc[:, 0].idxmax() == "ViT"
    assert set(names["verdicts"]["Choice"]) == {"ViT"}


@pytest.mark.fault
@pytest.mark.parametrize("seed", range(8))
def test_the_select_notebook_reaches_the_librarys_choice_and_its_flips_are_real(real, seed):
    rng, archs = np.random.default_rng(seed), list("abcd")
    models = {a: (int(rng.integers(100, 999)), wrong(rng.integers(110))) for a in archs}
    weights = dict(
        zip(["clean", "calibration", "latency", "params"], rng.dirichlet([2] * 4), strict=True)
    )
    models["guesser"] = 1, wrong(200)
    reference = Reference(latency_ms=3, params=300) if seed > 3 else None
    ms = dict(zip(archs, rng.uniform(1, 9, 4), strict=True))
    limits = [  # each excludes one more model
        {},
        {"max_params": sorted(size for size, _ in models.values())[-2]},
        {"max_latency_ms": round(sorted(ms.values())[-2], 12)},
        {"min_class_recall": sorted((own == EVEN).mean() for _, own in models.values())[2] - 0.003},
    ][seed % 4]
    report = Report(
        [staged(real, models, ms=ms, weights=Weights(**weights), reference=reference, **limits)]
    )

    names, _ = run_notebook("select", report)
    (choice,) = report.choices
    assert set(names["eligible"].index) == set(models) - set(choice.excluded)
    assert len(choice.excluded) == 1 + len(limits)
    scores = names["parts"][""].sum(axis=1)
    assert scores.to_dict() == pytest.approx(choice.parts.sum(axis=1).to_dict())
    assert scores.index[0] == report.choice

    def winner(criterion, share):
        rest = (1 - share) / (1 - weights[criterion])
        moved = {name: share if name == criterion else w * rest for name, w in weights.items()}
        return report.select(weights=moved).choice

    for criterion, (_, _, share, at, to) in zip(
        weights, names["flips"][""].itertuples(), strict=True
    ):
        step = 1e-6 * np.sign(at - share)
        tried = (0, 1) if np.isnan(at) else (at - step, at + step)
        expected = [report.choice, report.choice if np.isnan(at) else to]
        assert [winner(criterion, each) for each in tried] == expected


def test_test_images_without_a_relative_in_training_get_their_own_score(real):
    runs = with_data(staged(real, {"net": (1, wrong(40))}), with_relative={"test": range(200, 400)})
    assert "gets 90.0% of the 400" in answer_of(runs)[1]
    assert "On the other 200, it gets 80.0%" in answer_of(runs)[1]
    assert "without a relative in training | 80.00%" in " ".join(card_of(runs, "net").split())


def test_the_answer_and_the_card_repeat_every_doubt_and_name_untested_classes(real):
    doubts = ("Related photos were not looked for.", "A class is <b>small</b>.")
    runs = with_dataset(staged(real, UNEQUAL), doubts=doubts, class_names=("a", "b", "lonely"))
    for doubt in doubts:
        assert doubt in answer_of(runs)[1] and markdown_text(doubt) in card_of(runs, "big")
    assert "no score here covers them: lonely" in answer_of(runs)[1]
    assert "<b>" not in card_of(runs, "big") + Report([runs]).answer._repr_html_()


def test_a_card_says_when_its_file_was_not_scored(real):
    run = real.records["cnn"][0]
    scores = {key: own for key, own in run.scores.items() if not key[0].startswith("onnx")}
    card = model_card(real, replace(run, scores=scores), "onnx")
    top1 = f"{real.scores('cnn')[0].mean():.2%}"
    assert "was not scored" in card and top1 in card and "| This file" not in card
    assert "was not scored" not in card_of(real, "cnn")


def test_a_card_does_not_promise_that_a_checkpoints_licence_is_all(real):
    keys = {"model": "timm:resnet18", "weights": "tv_in1k"}
    entry = real.study.models["cnn"].model_copy(update=keys | {"licence": "BSD-3-Clause"})
    run = real.records["cnn"][0]
    run = replace(run, job=replace(run.job, spec=run.job.spec.model_copy(update=keys)))
    card = model_card(with_study(real, models=real.study.models | {"cnn": entry}), run, "onnx")
    assert "BSD-3-Clause" in card and "ImageNet" in card and "ImageNet" not in card_of(real, "cnn")


def test_without_timings_latency_is_left_out_and_the_report_says_so(real):
    report = Report([replace(weighted(real), timings=[])])
    assert "Latency is left out of the score" in str(report.answer)
    assert "No latency is reported" in said("aggregate", report)


@pytest.mark.parametrize(("remembered", "told"), [(300, "On 100 other test"), (400, "not count")])
def test_remembering_relatives_is_not_beating_chance(real, remembered, told):
    guesses = np.random.default_rng(0).permutation(EVEN)
    runs = staged(real, {"net": (1, np.where(np.arange(400) < remembered, EVEN, guesses))})
    assert answer_of(runs)[0] == "net"
    leaked = dict.fromkeys(["validation", "test"], range(remembered))
    choice, answer = answer_of(with_data(runs, with_relative=leaked))
    assert choice is None and told in answer

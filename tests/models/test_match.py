import sys

import nbformat
import numpy as np
import pytest
from helpers import ROOT, TINY, command, variant
from hypothesis import given, settings, strategies as st
from ruamel.yaml import YAML

import cnnvit
from cnnvit.cli import main
from cnnvit.errors import Refusal
from cnnvit.models.budget import matched_costs
from cnnvit.models.cost import count_params
from cnnvit.models.search import search
from cnnvit.records.store import Store
from cnnvit.study.load import load_study

SMALL = {"width": 16, "depth": 2, "heads": 4, "mlp_width": 32}


def transformer(point):
    """Costs by a hand formula, for 65 tokens and 4 heads."""
    width, depth, hidden = point
    weights = depth * (4 * width**2 + 2 * width * hidden)
    return None if width % 4 else (weights + 214 * width, 65 * (weights + depth * 130 * width))


@settings(max_examples=25)
@given(st.tuples(st.integers(12, 100), st.integers(2, 16), st.integers(64, 1024)))
def test_a_target_that_can_be_met_is_met(secret):
    target = transformer((4 * secret[0], *secret[1:]))
    point, costs = search(transformer, (128, 7, 256), np.array([target], float), 0.01, 60)
    assert costs == transformer(point)
    assert all(max(pair) <= 1.01 * min(pair) for pair in zip(costs, target, strict=True))


def test_a_list_of_widths_is_matched_to_another_model():
    rival = cnnvit.build_model("cnn", 10, widths=[13, 31], depths=[2, 2])
    args = {"widths": [8, 16], "depths": [2, 2]}
    match = cnnvit.match_budget("cnn", "widths", rival, 10, args=args, tolerance=0.03)
    built = cnnvit.build_model("cnn", 10, **match.args)
    assert match.matched and match.args["depths"] == [2, 2]
    assert count_params(built) == match.params == pytest.approx(count_params(rival), rel=0.03)
    assert cnnvit.count_macs(built) == pytest.approx(cnnvit.count_macs(rival), rel=0.03)


def test_the_nearest_is_shown_when_nothing_matches(monkeypatch):
    monkeypatch.setattr("cnnvit.models.match.SECONDS", 8)  # the nearest comes early
    sizes = {
        depth: count_params(cnnvit.build_model("vit", 10, **SMALL | {"depth": depth}))
        for depth in (4, 5)
    }
    wanted = round(0.7 * sizes[4] + 0.3 * sizes[5])
    match = cnnvit.match_budget("vit", ["depth"], (wanted, None), 10, args=SMALL)
    assert (match.matched, match.args["depth"]) == (False, 4)
    assert match.gap == pytest.approx(wanted / sizes[4] - 1)


@pytest.mark.parametrize(
    ("free", "target", "told"),
    [
        ("widht", (9, 9), "Did you mean 'width'"),
        ("dropout", (9, 9), "only positive whole numbers"),
        ([], (9, 9), "Name the arguments"),
        ("width", (None, None), "The target must be"),
    ],
)
def test_a_wrong_question_is_refused(free, target, told):
    with pytest.raises(Refusal, match=told):
        cnnvit.match_budget("vit", free, target, 10)


def test_the_command_prints_a_line_that_passes_the_budget_check(tmp_path, capsys):
    head = "extends: paper\nmodels:\n  third:\n    model: vit\n"
    (path := tmp_path / "three.yaml").write_text(f"{head}    args: {{depth: 4}}")
    assert main(["match", str(path), "third", "width", "mlp_width"]) == 0
    line = capsys.readouterr().out.splitlines()[-1]
    assert YAML(typ="safe").load(line)["args"]["depth"] == 4
    path.write_text(f"{head}  {line}")
    assert len(matched_costs(load_study(path), 100)) == 3


def test_the_example_is_matched_and_only_its_own_model_is_left_to_train(tmp_path):
    study, store = load_study(ROOT / "examples/mixer/with-mixer.yaml"), Store(tmp_path)
    assert matched_costs(study, 100)["macs_gap"].max() < 0.01
    assert {job.arch for job in store.trials(study) if not store.published(job)} == {"mixer"}
    for arch in ("cnn", "vit"):
        winner = store.winner(study, arch, store.trials(study)[0].dataset)
        assert all(store.published(winner.with_seed(seed)) for seed in study.seeds)


def test_the_notebook_shows_the_line_that_the_command_prints(tmp_path, capsys):
    assert main(["match", "demo", "vit", "width", "mlp_width"]) == 0
    papermill = [sys.executable, "-m", "papermill", ROOT / "notebooks/budget.ipynb"]
    given = ["-p", "study", "demo", "-p", "free", "width mlp_width"]
    code, told = command(*papermill, tmp_path / "out.ipynb", *given)
    assert code == 0, told
    (cell,) = (c for c in nbformat.read(tmp_path / "out.ipynb", 4).cells if c.id == "budget-match")
    assert cell.outputs[0].data["text/plain"] == capsys.readouterr().out.strip()


def test_the_command_matches_given_costs_and_fails_if_it_cannot(monkeypatch, capsys):
    assert main(["match", "demo", "vit", "mlp_width", "--params", "1e6"]) == 0
    params = int(capsys.readouterr().out.split()[1].replace(",", ""))
    assert params == pytest.approx(1_000_000, rel=0.01)
    monkeypatch.setattr("cnnvit.models.match.SECONDS", 0)
    assert main(["match", "demo", "vit", "mlp_width", "--params", "1,000,000"]) == 1
    assert capsys.readouterr().out.startswith("No match.")


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"to": "cn"}, "Did you mean 'cnn'"),
        ({"to": "cnn", "macs": 9}, "but not both"),
        ({"params": 0}, r"(?s)params cannot be 0.*cnnvit.match_model\("),
    ],
)
def test_a_wrong_target_is_refused(keys, told):
    with pytest.raises(Refusal, match=told):
        cnnvit.match_model(TINY, "vit", "width", **keys)


def test_the_budget_follows_the_datas_classes_and_a_miss_is_refused(tmp_path):
    own, digits = (cnnvit.check_budget(TINY, data) for data in ("cifar100", None))
    assert (own.loc["cnn", "dataset"], digits.loc["cnn", "dataset"]) == ("cifar100", "digits")
    assert (own["params"] > digits["params"]).all()
    with pytest.raises(Refusal, match="not within"):
        cnnvit.check_budget(variant(tmp_path, "budget: {tolerance: 0.01}"))

import numpy as np
import pytest
import torch
from helpers import complete_study, cpu, variant
from sklearn.metrics import log_loss

import cnnvit
from cnnvit.analysis.collect import collect
from cnnvit.data import corruptions
from cnnvit.data.dataset import open_dataset
from cnnvit.errors import Refusal
from cnnvit.evaluation import conditions
from cnnvit.evaluation.scorer import load_model, open_scorer
from cnnvit.records.run import COMPLETE
from cnnvit.study import stages


@pytest.fixture(scope="module")
def evidence(study, trained):
    return collect(study, trained)[0]


@pytest.fixture(scope="module")
def dataset(study, evidence):
    return open_dataset(evidence.dataset, study.recipe)


def test_stages_name_the_families_that_exist():
    assert tuple(corruptions.FAMILIES) == stages.FAMILIES


@pytest.mark.parametrize("place", [0, 2], ids=["cnn", "vit"])
@pytest.mark.parametrize("condition", ["clean", "noise"])
def test_results_are_what_the_plain_model_gives(study, trained, dataset, place, condition):
    job, test = trained.jobs(study)[place], dataset.splits["test"]
    pixels = test.images / 255
    if condition == "noise":
        pixels = np.clip(pixels + 0.15 * corruptions.noise_field(test.images), 0, 1)
    x = torch.from_numpy((pixels - 0.3) / 0.3).permute(0, 3, 1, 2)
    p = load_model(job, trained.own(job)).double()(x).softmax(1).detach().numpy()
    results = cnnvit.load_report(study, runs=trained.folder).results
    own = results.query(
        "arch == @job.arch and seed == 11 and variant == 'base' and split == 'test'"
    )
    figure = own[own["condition"] == condition].set_index("metric")["value"]
    assert figure["top1"] == pytest.approx(np.mean(p.argmax(1) == test.labels))
    assert figure["nll"] == pytest.approx(log_loss(test.labels, p), rel=1e-4)


def test_temperature_changes_no_answer_and_lowers_validation_nll(evidence):
    for arch in evidence.archs:
        plain, scaled = (
            [evidence.scores(arch, c, "clean", "validation", v) for c in ("prediction", "nll")]
            for v in ("base", "temperature")
        )
        assert (plain[0] == scaled[0]).all()
        assert (scaled[1].mean(axis=1) < plain[1].mean(axis=1)).all()


def test_batchnorm_adapts_to_training_images_and_changes_no_weight(
    study, trained, dataset, evidence
):
    stage = next(s for s in stages.all_stages(study) if s.kind == "adaptation")
    images = conditions.adaptation_images(stage, dataset)
    train = {image.tobytes() for image in dataset.splits["train"].images}
    assert {image.tobytes() for image in images["bn-control"]} <= train

    job = trained.jobs(study)[0]
    scorer = open_scorer(job, trained.own(job), cpu())
    before = scorer.model.stem[1].running_mean.clone()
    noisy = images["bn-adapted"]
    logits = scorer.adapted(noisy).logits(noisy)
    assert torch.equal(scorer.model.stem[1].running_mean, before)
    # On the images themselves, that is training mode, but for the variance's correction.
    x = torch.from_numpy((noisy - 0.3) / 0.3).permute(0, 3, 1, 2)
    plain = torch.from_numpy(scorer.logits(noisy))
    wanted = scorer.model.train()(x)
    assert (torch.from_numpy(logits) - wanted).abs().max() < 0.01 < (plain - wanted).abs().max()
    for arch, is_adapted in (("cnn", True), ("vit", False)):
        assert (("bn-adapted", "test", "noise") in evidence.records[arch][0].scores) == is_adapted


def test_a_new_condition_costs_no_training_and_its_images_are_made_once(
    tmp_path, study, store, monkeypatch
):
    made = []
    monkeypatch.setattr(
        conditions, "corrupt", lambda x, *cell: made.append(cell) or corruptions.corrupt(x, *cell)
    )
    done = [(store.own(job) / COMPLETE).read_bytes() for job in store.jobs(study)]
    weighted = variant(tmp_path, "selection: {weights: {corruption: 0.3}}")
    (evidence,) = collect(weighted, complete_study(weighted, store))
    assert done == [(store.own(job) / COMPLETE).read_bytes() for job in store.jobs(study)]
    runtimes = 1 + len(weighted.evaluation.exports)
    assert len(set(made)) == 70 and len(made) == 70 * runtimes  # and not for each of four runs
    on_validation = evidence.corruption_scores("cnn", "validation").mean()
    criteria = cnnvit.load_report(weighted, runs=store.folder).criteria
    assert criteria.at["cnn", "corruption"] == pytest.approx(on_validation)


def test_official_files_are_read_in_their_own_order(tmp_path, store, dataset):
    """Severity 1 holds the clean images, shuffled; the others are black."""
    test = dataset.splits["test"]
    order = np.random.default_rng(0).permutation(len(test))
    images = np.zeros((5 * len(test), 32, 32, 3), np.uint8)
    images[: len(test)] = test.images[order].repeat(4, axis=1).repeat(4, axis=2)
    (folder := tmp_path / "C").mkdir()
    np.save(folder / "labels.npy", np.tile(test.labels[order], 5))
    for family in (*stages.OFFICIAL_FAMILIES, "spatter"):
        np.save(folder / f"{family}.npy", images)
    study = variant(tmp_path, "evaluation: {official_corruptions: C}")
    results = cnnvit.load_report(study, runs=complete_study(study, store).folder).results
    own = results.query("arch == 'cnn' and variant == 'base' and metric == 'top1'")
    top1 = own.groupby("condition", observed=True)["value"].mean()
    assert len(stages.OFFICIAL_FAMILIES) == 15 and "frost" in stages.OFFICIAL_FAMILIES
    for family in stages.OFFICIAL_FAMILIES:
        assert top1[f"{family}:1"] > 0.4 and top1[f"{family}:5"] < 0.15

    np.save(folder / "labels.npy", np.zeros(len(images), int))
    with pytest.raises(Refusal, match="belongs to another data set"):
        next(conditions.chunks(stages.all_stages(study)[-1], dataset, study))

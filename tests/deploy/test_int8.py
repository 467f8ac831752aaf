"""How an int8 file is made, and which one is kept."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from helpers import variant
from onnx.reference import ReferenceEvaluator
from scipy.special import softmax
from torch import nn
from torch.nn import functional

from cnnvit.analysis.collect import collect
from cnnvit.data.dataset import open_dataset
from cnnvit.data.pixels import normalised
from cnnvit.deploy import convert, exports, quantise, script, static
from cnnvit.deploy.loss import top1_loss
from cnnvit.deploy.quantise import Quantiser, int8_share
from cnnvit.evaluation.evaluate import evaluate
from cnnvit.evaluation.scorer import open_own_split, open_scorer
from cnnvit.records.run import Folds, RunFolder
from cnnvit.study.stages import core_stages

IMAGES = np.random.default_rng(0).standard_normal((96, 3, 16, 16), np.float32)
CALIBRATING, UNSEEN = IMAGES[:64], IMAGES[64:]


class Uneven(nn.Module):
    """Every operation that the static method knows, and two maps whose channels are far apart."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, padding=1)
        self.grouped = nn.Conv2d(32, 32, 3, padding=1, groups=2)
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32, bias=False)
        self.gate = nn.Conv2d(32, 32, 1)
        self.project = nn.Conv2d(32, 32, 1)
        self.shrink = nn.Conv2d(32, 48, 3, stride=2, padding=1)
        self.last = nn.Conv2d(48, 48, 3, padding=1)
        self.hidden = nn.Linear(48, 48)
        self.head = nn.Linear(48 + 32, 5)
        loudness = torch.logspace(0, 2.5, 32)[:, None, None]
        with torch.no_grad():
            self.stem.weight *= loudness[..., None]
            self.grouped.weight /= (
                loudness.reshape(2, 1, 16, 1, 1).expand(-1, 16, -1, -1, -1).flatten(0, 1)
            )
            self.grouped.weight *= 8
            self.shrink.weight *= 30  # so that ReLU6 clips

    def forward(self, images):
        x = self.grouped(functional.max_pool2d(self.stem(images), 2).relu())
        inner = functional.hardswish(self.depthwise(x))
        inner = inner * self.gate(inner.mean((2, 3), keepdim=True)).sigmoid()
        x = (x + self.project(inner)).relu()
        last = functional.silu(self.last(functional.relu6(self.shrink(x))))
        return self.head(torch.cat([self.hidden(last.mean((2, 3))), x.amax((2, 3))], dim=1))


class Tokens(nn.Module):
    """As in a transformer, one channel is far louder than the rest."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 64, 2, stride=2)
        self.first = nn.Linear(64, 128)
        self.second = nn.Linear(128, 64)
        self.head = nn.Linear(64, 5)
        with torch.no_grad():
            self.embed.weight[0] *= 100
            self.first.weight[:, 0] /= 100

    def forward(self, images):
        tokens = self.embed(images).flatten(2).mT
        return self.head(self.second(functional.gelu(self.first(tokens))).amax(dim=1))


@pytest.fixture(scope="module")
def fp32():
    torch.manual_seed(0)
    return {net: convert.to_onnx(net().eval(), IMAGES[:4]) for net in (Uneven, Tokens)}


def relative_error(original, content):
    """Against how much the logits differ from image to image."""
    expected = script.open_model(original)(UNSEEN)
    model = script.open_model(content)
    found = np.concatenate([model(image[None]) for image in UNSEEN])
    return np.sqrt(np.mean((found - expected) ** 2) / expected.var(axis=0).mean())


@pytest.mark.parametrize(
    ("net", "methods"),
    [
        (Uneven, ["static", "static from 8x8", "static from 4x4", "dynamic", "weight-only"]),
        (Tokens, ["dynamic", "weight-only"]),
    ],
)
def test_each_method_gives_a_small_standard_file_with_the_same_logits(fp32, net, methods):
    quantiser = Quantiser(fp32[net], CALIBRATING)
    assert list(quantiser.methods) == methods
    for method in methods:
        content = quantiser.make(method)
        assert content == Quantiser(fp32[net], CALIBRATING).make(method)
        assert relative_error(fp32[net], content) < 0.3
        assert int8_share(content) > 0.95 and len(content) < 0.45 * len(fp32[net])
        assert script.open_model(content)(UNSEEN[:3]).shape == (3, 5)

        model = onnx.load_from_string(content)
        onnx.checker.check_model(model, full_check=True)
        assert {node.domain for node in model.graph.node} == {""}
        head, original_head = model.graph.node[-1], onnx.load_from_string(fp32[net]).graph.node[-1]
        assert (head.op_type, head.input[1:]) == ("Gemm", original_head.input[1:])


def test_the_operators_specification_gives_the_same_logits_as_onnx_runtime(fp32):
    content = Quantiser(fp32[Tokens], CALIBRATING).make("dynamic")
    (expected,) = ReferenceEvaluator(content).run(None, {"images": UNSEEN[:1]})
    np.testing.assert_allclose(script.open_model(content)(UNSEEN[:1]), expected, atol=2e-3)


@pytest.mark.parametrize(("net", "method"), [(Uneven, "static"), (Tokens, "dynamic")])
def test_equalising_saves_the_quiet_channels(fp32, net, method, monkeypatch):
    quantiser = Quantiser(fp32[net], CALIBRATING)
    equalised = relative_error(fp32[net], quantiser.make(method))
    for module in (static, quantise):
        monkeypatch.setattr(module, "equalising", np.ones_like)
    assert relative_error(fp32[net], quantiser.make(method)) > 2 * equalised


def test_the_bias_gives_back_what_rounding_takes_from_the_mean(fp32, monkeypatch):
    bright = CALIBRATING + 3
    quantiser = Quantiser(fp32[Uneven], bright)

    def drift():
        int8 = script.open_model(quantiser.make("weight-only"))
        return np.abs((int8(bright) - script.open_model(fp32[Uneven])(bright)).mean(axis=0)).mean()

    corrected = drift()
    monkeypatch.setattr(quantise, "mean_shift", lambda *_: 0)
    assert drift() > 2 * corrected


def test_no_two_products_overflow_sixteen_bits(fp32):
    graph = onnx.load_from_string(Quantiser(fp32[Uneven], CALIBRATING).make("static")).graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    places = {"QLinearConv": 3, "MatMulInteger": 1}
    weights = [constants[n.input[places[n.op_type]]] for n in graph.node if n.op_type in places]
    dense = [weight.astype(int) for weight in weights if weight.shape[1] > 1]
    assert len(dense) == 6 and all(2 * 255 * np.abs(each).max() < 2**15 for each in dense)


def test_the_int8_share_counts_all_weights_but_the_float_ones(fp32):
    content = Quantiser(fp32[Tokens], CALIBRATING).make("dynamic")
    embedding, hidden, head = 3 * 64 * 2 * 2, 2 * 64 * 128, 64 * 5
    assert int8_share(fp32[Tokens]) == 0
    assert int8_share(content) == (embedding + hidden) / (embedding + hidden + head)


def calibrated(rng, count, classes=6):
    """Logits, and labels that are drawn from their probabilities."""
    logits = 4 * rng.standard_normal((count, classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize(("classes", "error"), [(2, 0.5), (6, 0.3), (6, 0.6), (30, 0.3)])
def test_the_expected_loss_of_few_images_is_near_the_true_one(classes, error):
    rng = np.random.default_rng(0)
    before, labels = calibrated(rng, 60_000, classes)
    after = before + error * rng.standard_normal(before.shape)
    chances, rows = softmax(before, axis=1), np.arange(len(labels))
    true = np.mean(chances.max(axis=1) - chances[rows, after.argmax(axis=1)])
    # Its own confidence must not matter.
    loss = top1_loss(3 * before[:500], 3 * after[:500], labels[:500])
    assert 0.7 * true < loss.expected < 1.7 * true


@pytest.mark.parametrize(("error", "least", "most"), [(0.12, 0.95, 1), (0.6, 0, 0)])
def test_the_verdict_on_150_images_is_no_coin_toss(error, least, most):
    """The true losses are about 0.1 and 2 points."""
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(100):
        before, labels = calibrated(rng, 150)
        after = before + error * rng.standard_normal(before.shape)
        verdicts.append(top1_loss(before, after, labels).is_small)
    assert least <= np.mean(verdicts) <= most


@pytest.mark.parametrize(("spoilt", "is_small"), [(3, True), (6, False)])
def test_the_labels_overrule_the_expectation_only_beyond_chance(spoilt, is_small):
    before, labels = calibrated(np.random.default_rng(0), 200, classes=2)
    before[:spoilt], labels[:spoilt] = [0.01, 0], 0
    after = before.copy()
    after[:spoilt] *= -1
    loss = top1_loss(before, after, labels)
    assert loss.counted == pytest.approx(spoilt / 200) and loss.is_small == is_small


def test_logits_that_are_not_numbers_are_no_small_loss():
    before, labels = calibrated(np.random.default_rng(0), 200)
    after = before.copy()
    after[0] = np.nan
    assert not top1_loss(before, after, labels).is_small


def test_a_bolder_method_is_tried_only_if_it_is_clearly_faster():
    latencies_ms = {"boldest": 2, "bold": 4.5, "brisk": 3.9, "mild": 4, "careful": 5}
    assert exports.worth_trying(latencies_ms) == ["boldest", "mild", "careful"]


@pytest.fixture
def unquantised(study, store, monkeypatch):
    """A CNN's run without its int8 file. Each method is faster than the more careful ones."""
    job = next(job for job in store.jobs(study) if job.arch == "cnn")
    (store.own(job) / "exports/int8.json").unlink()
    monkeypatch.setattr(
        exports, "_latencies_ms", lambda files, *_: {m: 2.0**i for i, m in enumerate(files)}
    )
    return job, store.own(job)


def inputs_of(job, split):
    recipe = job.spec.recipe
    own = open_dataset(job.dataset, recipe).splits[split]
    return normalised(own.images, recipe.mean, recipe.std), own.labels


def test_int8_is_calibrated_on_training_images_and_judged_on_validation(unquantised, monkeypatch):
    (job, run), seen = unquantised, []

    def clipping(content, inputs):
        seen.append(inputs)
        return Quantiser(content, inputs / 100)

    monkeypatch.setattr(exports, "Quantiser", clipping)
    list(exports.export_runs([(job, run)]))
    assert {x.tobytes() for x in seen[0]} <= {x.tobytes() for x in inputs_of(job, "train")[0]}

    export, original = run.export("int8"), run.export_file("onnx").read_bytes()
    images, labels = inputs_of(job, "validation")
    before, after = (
        np.mean(script.open_model(content)(images).argmax(axis=1) == labels)
        for content in (original, clipping(original, seen[0]).make("static"))
    )
    assert export.trials[0].lost == pytest.approx(before - after) and before - after > 0.1
    assert export.method == export.trials[-1].method != "static" and run.has_file("int8")


def test_a_run_whose_every_file_loses_too_much_has_none(study, store, unquantised, monkeypatch):
    monkeypatch.setattr(quantise, "EIGHT_BITS", 1)
    monkeypatch.setattr(static, "SEVEN_BITS", 1)
    list(exports.export_runs([unquantised]))
    (runs,) = collect(study, store)
    assert "seed 11, even weight-only int8 loses" in runs.unavailable("int8")["cnn"]
    assert "int8" not in {name for name, *_ in runs.records["cnn"][0].scores}


def test_a_file_that_is_mostly_float_is_not_called_int8(unquantised, monkeypatch):
    monkeypatch.setattr(Quantiser, "_methods", lambda *_: {"weight-only": set()})
    monkeypatch.setattr(quantise, "SPARED_SHARE", 2)
    list(exports.export_runs([unquantised]))
    _, run = unquantised
    assert not run.has_file("int8")
    assert "makes only 0% of the weights 8-bit" in run.export("int8").failure


def test_no_file_meets_an_image_twice(unquantised, monkeypatch):
    (job, run), calls, open_model = unquantised, Counter(), script.open_model

    def counting(content, *args, **kwargs):
        model = open_model(content, *args, **kwargs)
        return lambda images: calls.update([(content, images.tobytes())]) or model(images)

    monkeypatch.setattr(script, "open_model", counting)
    list(exports.export_runs([(job, run)]))
    kept = run.export_file("int8").read_bytes()
    assert {calls[kept, image.tobytes()] for image in inputs_of(job, "validation")[0]} == {1}


@pytest.mark.parametrize("keys", ["", "selection: {normal: '0'}"])  # the second stores logits
def test_validation_images_are_judged_as_held_out(store, unquantised, tmp_path, monkeypatch, keys):
    """Here a head that had not seen the images would be sure of one class, whatever the file."""
    job = store.jobs(variant(tmp_path, keys))[0]
    run = store.own(job)
    _, labels = inputs_of(job, "validation")
    offsets = np.zeros((len(labels), 10), np.float32)
    offsets[:, 0] = 1000
    logits = (
        open_scorer(job, run, exports.CPU).logits(open_own_split(job, run)["validation"].images)
        + offsets
    )
    monkeypatch.setattr(RunFolder, "folds", lambda _: Folds(logits, None, None, offsets))
    monkeypatch.setattr(exports, "Quantiser", lambda file, inputs: Quantiser(file, inputs / 100))
    list(evaluate([(job, run)], core_stages(job.study), exports.CPU))
    list(exports.export_runs([(job, run)]))
    assert run.export("int8").trials[0].lost == 0

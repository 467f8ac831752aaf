import pytest
import torch
from helpers import variant
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import cnnvit
from cnnvit.errors import Refusal
from cnnvit.models.budget import matched_costs
from cnnvit.models.cost import count_params
from cnnvit.models.vit import Attention
from cnnvit.study.load import load_study

VIT_MACS = 67_614_976


@pytest.mark.parametrize(
    ("name", "classes", "size", "params", "macs"),
    [
        ("cnn", 100, 32, 959_452, 67_922_688),
        ("vit", 100, 32, 955_236, VIT_MACS),
        ("torchvision:squeezenet1_1", 200, 224, 825_096, 279_929_536),
        ("torchvision:mobilenet_v3_small", 200, 224, 1_722_856, 55_691_200),
        ("torchvision:shufflenet_v2_x1_0", 200, 224, 1_458_604, 144_088_792),
        ("torchvision:mobilenet_v2", 200, 224, 2_480_072, 299_750_272),
        ("torchvision:efficientnet_b0", 200, 224, 4_263_748, 384_790_752),
        ("torchvision:resnet18", 200, 224, 11_279_112, 1_813_663_744),
        ("torchvision:efficientnet_v2_s", 200, 224, 20_433_688, 2_848_871_872),
        ("timm:resnet18", 200, 224, 11_279_112, 1_813_663_744),
    ],
)
def test_counts_are_the_protocols(name, classes, size, params, macs):
    model = cnnvit.build_model(name, num_classes=classes)
    assert (count_params(model), cnnvit.count_macs(model, image_size=size)) == (params, macs)


class Fused(nn.Module):
    def __init__(self, plain):
        super().__init__()
        self.plain = plain

    def forward(self, x):
        layers = self.plain.query, self.plain.key, self.plain.value
        q, k, v = (layer(x).unflatten(-1, (4, -1)).transpose(1, 2) for layer in layers)
        return self.plain.out(scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Torchs(nn.Module):
    def __init__(self, plain):
        super().__init__()
        self.inner = nn.MultiheadAttention(128, 4, batch_first=True)
        layers = plain.query, plain.key, plain.value
        self.inner.in_proj_weight.data = torch.cat([layer.weight for layer in layers])
        self.inner.in_proj_bias.data = torch.cat([layer.bias for layer in layers])
        self.inner.out_proj.load_state_dict(plain.out.state_dict())

    def forward(self, x):
        return self.inner(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize("rewrite", [Fused, Torchs])
def test_attention_counts_the_same_however_it_is_written(rewrite):
    model = cnnvit.build_model("vit", num_classes=100)
    for block in model.blocks:
        block.attention = rewrite(block.attention)
    assert cnnvit.count_macs(model) == VIT_MACS


def test_torchs_own_encoder_layer_counts_the_same():
    model = cnnvit.build_model("vit", num_classes=100)
    layers = (nn.TransformerEncoderLayer(128, 4, 256, batch_first=True) for _ in range(7))
    model.blocks = nn.Sequential(*layers)
    assert cnnvit.count_macs(model) == VIT_MACS


def test_our_attention_computes_what_torchs_does():
    torch.manual_seed(0)
    ours, x = Attention(128, 4), torch.randn(2, 65, 128)
    torch.testing.assert_close(ours(x), Torchs(ours)(x))


def test_counting_leaves_the_model_as_it_was():
    model = cnnvit.build_model("cnn", num_classes=10)
    cnnvit.count_macs(model)
    assert model.training and model.stem[1].num_batches_tracked == 0


def test_an_operator_that_cannot_be_counted_is_named():
    class Distances(nn.Module):
        def forward(self, x):
            return torch.cdist(x[0], x[0], p=1)

    with pytest.raises(Refusal, match="cdist"):
        cnnvit.count_macs(Distances())


@pytest.mark.parametrize(
    ("name", "args", "told"),
    [
        ("vitt", {}, "Did you mean 'vit'"),
        ("torchvision:resnet81", {}, "Did you mean 'resnet"),
        ("vit", {"widht": 8}, "Did you mean 'width'"),
        ("vit", {"width": 30}, "multiple of heads"),
        ("nowhere.py:make", {}, "no model file"),
    ],
)
def test_a_wrong_model_is_refused(name, args, told):
    with pytest.raises(Refusal, match=told):
        cnnvit.build_model(name, num_classes=10, **args)


@pytest.mark.parametrize(("name", "classes"), [("paper", 100), ("demo", 10)])
def test_shipped_budgets_are_matched(name, classes):
    assert matched_costs(load_study(name), classes)["params_gap"].max() < 0.01


def test_a_missed_budget_is_refused(tmp_path):
    with pytest.raises(Refusal, match=r"(?s)not within 1.00%.*cnn has [\d,]+ MACs"):
        matched_costs(variant(tmp_path, "budget: {tolerance: 0.01}"), 10)


@pytest.mark.parametrize(
    ("product", "macs"),
    [
        (lambda x: x[0, 0, :5] @ x[0, 0, 0], 40),
        (lambda x: x[0, 0, 0] @ x[0, 0, 1], 8),
        (lambda x: torch.addmv(x[0, 0, 0, :5], x[0, 0, :5], x[0, 0, 0]), 40),
        (lambda x: torch.conv_transpose2d(x, torch.ones(3, 2, 4, 4), stride=2), 64 * 3 * 2 * 16),
    ],
)
def test_rarer_products_are_counted(product, macs):
    model = nn.Identity()
    model.forward = product
    assert cnnvit.count_macs(model, 8) == macs


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (lambda: cnnvit.build_model(Fused, 10), "name in quotes.*'nets.py:Fused'"),
        (lambda: cnnvit.build_model("cnn"), r"(?s)num_classes.*For example:.*build_model\("),
        (
            lambda: cnnvit.count_macs("cnn"),
            r"(?s)must be a Module, not str.*count_macs\(cnnvit.build",
        ),
        (lambda: cnnvit.match_budget(Fused, "width", (9, 9), 10), "'nets.py:Fused'"),
    ],
)
def test_a_wrong_argument_is_answered_with_what_to_type(call, told):
    with pytest.raises(Refusal, match=told):
        call()

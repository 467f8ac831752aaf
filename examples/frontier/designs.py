"""Every idea that the search tries, as a switch."""

import torch
from torch import nn
from torch.nn import functional as F

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU}


def conv(inputs, outputs, size, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Whiten(nn.Module):
    """Haar filters of opponent colours hardly correlate on photos, so scaling them whitens."""

    def __init__(self):
        super().__init__()
        haar = torch.tensor([[1.0, 1], [1, -1]])
        colours = torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]])
        filters = torch.kron(colours, torch.kron(haar, haar)).view(12, 3, 2, 2)
        self.register_buffer("filters", torch.cat([filters, -filters]))
        self.norm = nn.BatchNorm2d(24)

    def forward(self, x):
        x = torch.cat([x, x[:, :, -1:]], dim=2)
        x = torch.cat([x, x[:, :, :, -1:]], dim=3)
        return self.norm(F.conv2d(x, self.filters))


class Excite(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, width))

    def forward(self, x):
        return x * 2 * self.gate(x.mean(dim=(2, 3))).sigmoid()[:, :, None, None]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def down(inputs, outputs, act, pool):
    if pool:
        layer, norm = conv(inputs, outputs, 3)
        return [layer, nn.MaxPool2d(2), norm, act()]
    return [conv(inputs, outputs, 3, 2), act()]


class CNN(nn.Module):
    """A stage is (kind, width, blocks): "p" has plain blocks, "i" inverted ones, and "m" those after a pooled convolution."""

    def __init__(
        self,
        num_classes,
        stages,
        whiten=True,
        act="gelu",
        pool=True,
        excite=False,
        gain=1.0,
        head=0,
        kernel=3,
        expand=3,
        maximum=False,
        dirac=False,
    ):
        super().__init__()
        act = ACTIVATIONS[act]
        layers, inputs = [Whiten() if whiten else conv(3, 24, 3), act()], 24

        def inverted(inputs, width, stride):
            wide = expand * inputs
            gate = [Excite(wide, inputs // 4)] if excite else []
            return [
                conv(inputs, wide, 1),
                act(),
                conv(wide, wide, kernel, stride, wide),
                act(),
                *gate,
                conv(wide, width, 1),
            ]

        for kind, width, blocks in stages:
            layers += inverted(inputs, width, 2) if kind == "i" else down(inputs, width, act, pool)
            for _ in range(blocks):
                if kind != "p":
                    block = Residual(*inverted(width, width, 1))
                    last = block[-1]
                else:
                    gate = [Excite(width, width // 4)] if excite else []
                    block = Residual(
                        conv(width, width, 3), act(), last := conv(width, width, 3), act(), *gate
                    )
                nn.init.constant_(last[1].weight, gain)
                layers.append(block)
            inputs = width
        if head:
            layers += [conv(inputs, head, 1), act()]
        self.layers, self.maximum = nn.Sequential(*layers), maximum
        for layer in self.layers.modules() if dirac else ():
            if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3) and layer.groups == 1:
                nn.init.dirac_(layer.weight.data[: layer.in_channels])
        self.head = nn.Linear(head or inputs, num_classes)

    def forward(self, images):
        x = self.layers(images)
        return self.head(x.amax(dim=(2, 3)) / 3 if self.maximum else x.mean(dim=(2, 3)))


class TokenNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view_as(x)


class Attention(nn.Module):
    def __init__(self, width, heads, side, positions, mimetic, qk_norm):
        super().__init__()
        self.heads, self.positions, self.qk_norm = heads, positions, qk_norm
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        grid = torch.cartesian_prod(torch.arange(side), torch.arange(side))
        if "relative" in positions:
            steps = torch.arange(1 - side, side).float()
            offsets = torch.cartesian_prod(steps, steps)
            if "local" in positions:
                table = -offsets.norm(dim=1) * 2.0 ** torch.linspace(1, -2, heads)[:, None]
            else:
                table = torch.zeros(heads, len(offsets))
            self.table = nn.Parameter(table / 4)
            apart = grid[:, None] - grid + side - 1
            self.register_buffer("index", apart[..., 0] * (2 * side - 1) + apart[..., 1], False)
        if "rotary" in positions:
            rates = 1.5 * 10 ** -torch.linspace(0, 1, width // heads // 4)
            angles = (grid[:, :, None] * rates).flatten(1)
            self.register_buffer("turn", torch.stack([angles.cos(), angles.sin()]), False)
        if mimetic:
            q, k, v = self.qkv.weight.data.chunk(3)
            k.copy_(nn.init.orthogonal_(q))
            self.out.weight.data.copy_(-nn.init.orthogonal_(v, 0.6).T)

    def rotate(self, x):
        (a, b), (cos, sin) = x.chunk(2, dim=-1), self.turn
        return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.qk_norm:
            q, k = (F.layer_norm(each, each.shape[-1:]) for each in (q, k))
        if "rotary" in self.positions:
            q, k = self.rotate(q), self.rotate(k)
        scores = q @ k.mT * q.shape[-1] ** -0.5
        if "relative" in self.positions:
            scores = scores + 4 * self.table[:, self.index]
        return self.out((scores.softmax(dim=-1) @ v).transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def forward(self, x):
        value, gate = x.chunk(2, dim=-1)
        return value * F.silu(gate)


class Merge(nn.Module):
    def __init__(self, inputs, outputs, side, norm):
        super().__init__()
        self.side, self.norm, self.project = side, norm(inputs), nn.Linear(inputs, outputs)

    def forward(self, x):
        x = self.project(self.norm(x)).unflatten(1, (self.side, self.side)).permute(0, 3, 1, 2)
        return F.max_pool2d(x, 3, 2, 1).flatten(2).mT


class ViT(nn.Module):
    """A stage is (width, blocks, hidden). The first has 64 tokens, and a second 16."""

    def __init__(
        self,
        num_classes,
        stages,
        stem=(32,),
        whiten=True,
        heads=4,
        positions="relative local",
        pooling="mean",
        gated=False,
        mimetic=False,
        qk_norm=False,
        norm="layer",
        head=0,
        stem_blocks=0,
        pool=True,
    ):
        super().__init__()
        width, side = stages[0][0], 8
        norm = {"layer": nn.LayerNorm, "batch": TokenNorm}[norm]
        self.stem = nn.Conv2d(3, width, 4, 4)
        if stem:
            self.stem = nn.Sequential(
                Whiten() if whiten else conv(3, 24, 3),
                nn.GELU(),
                *down(24, stem[0], nn.GELU, pool),
                *(Residual(conv(stem[0], stem[0], 3), nn.GELU()) for _ in range(stem_blocks)),
                *down(stem[0], width, nn.GELU, pool),
            )
        self.places = nn.Parameter(0.2 * torch.randn(64, width)) if "learned" in positions else 0
        self.blocks = nn.Sequential()
        for place, (outputs, blocks, hidden) in enumerate(stages):
            if place:
                self.blocks.append(Merge(width, outputs, side, norm))
                width, side = outputs, side // 2
            for _ in range(blocks):
                attention = Attention(width, heads, side, positions, mimetic, qk_norm)
                mlp = nn.Linear(width, hidden * (1 + gated)), Gated() if gated else nn.GELU()
                self.blocks.append(Residual(norm(width), attention))
                self.blocks.append(Residual(norm(width), *mlp, nn.Linear(hidden, width)))
        self.blocks.append(norm(width))
        if head:
            self.blocks.extend([nn.Linear(width, head), nn.GELU()])
        self.score = nn.Linear(head or width, 1) if pooling == "attention" else None
        self.head = nn.Linear(head or width, num_classes)

    def forward(self, images):
        x = self.blocks(self.stem(images).flatten(2).mT + self.places)
        if self.score:
            return self.head((self.score(x).softmax(dim=1) * x).sum(dim=1))
        return self.head(x.mean(dim=1))

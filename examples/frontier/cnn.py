"""A CNN of inverted residual blocks (Sandler and others, 2018), after a whitening first layer."""

from collections.abc import Sequence

from layers import Residual, Whiten, halve
from torch import Tensor, nn

FIRST_GAIN = 0.2  # of a residual branch, so that each block starts near the identity


def conv_norm(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> list[nn.Module]:
    """A 1x1 convolution mixes the channels, and a larger one filters each on its own."""
    groups = inputs if size > 1 else 1
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def inverted(inputs: int, outputs: int, expand: int, stride: int = 1) -> list[nn.Module]:
    wide = expand * inputs
    return [
        *conv_norm(inputs, wide),
        nn.GELU(),
        *conv_norm(wide, wide, 3, stride),
        nn.GELU(),
        *conv_norm(wide, outputs),
    ]


class CNN(nn.Module):
    """Each stage halves the image, and then has `depths` residual blocks."""

    def __init__(
        self,
        num_classes: int,
        widths: Sequence[int] = (56, 104, 144),
        depths: Sequence[int] = (3, 6, 3),
        expand: int = 3,
        features: int = 400,
    ) -> None:
        super().__init__()
        self.body = nn.Sequential(Whiten(), halve(24, widths[0]))
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            if stage:
                self.body.extend(inverted(widths[stage - 1], width, expand, stride=2))
            for _ in range(depth):
                self.body.append(block := Residual(*inverted(width, width, expand)))
                nn.init.constant_(block[-1].weight, FIRST_GAIN)
        self.body.extend([*conv_norm(widths[-1], features), nn.GELU()])
        self.head = nn.Linear(features, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        """(batch, 3, size, size) -> (batch, classes) logits."""
        return self.head(self.body(images).mean(dim=(2, 3)))

"""The residual CNN: 959,452 parameters and 67,922,688 MACs at its defaults, with 100 classes."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import relu


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    """A convolution and its BatchNorm, whose shift makes a convolution bias redundant."""
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = conv_norm(inputs, outputs, 3, stride)
        self.second = conv_norm(outputs, outputs, 3)
        same_shape = stride == 1 and inputs == outputs
        self.shortcut = nn.Identity() if same_shape else conv_norm(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return relu(self.second(relu(self.first(x))) + self.shortcut(x))


class CNN(nn.Module):
    """A 3x3 stem, then stages of residual blocks; every stage but the first halves the image."""

    def __init__(
        self,
        num_classes: int,
        widths: Sequence[int] = (24, 48, 96, 192),
        depths: Sequence[int] = (1, 3, 2, 1),
    ) -> None:
        super().__init__()
        self.stem = conv_norm(3, widths[0], 3)
        self.blocks = nn.Sequential()
        inputs = widths[0]
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            for block in range(depth):
                stride = 2 if stage > 0 and block == 0 else 1
                self.blocks.append(ResidualBlock(inputs, width, stride))
                inputs = width
        self.head = nn.Linear(inputs, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        """(batch, 3, size, size) -> (batch, classes) logits."""
        features = self.blocks(relu(self.stem(images)))
        logits: Tensor = self.head(features.mean(dim=(2, 3)))
        return logits

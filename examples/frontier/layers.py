"""What the two networks share: their first layers, and a residual branch."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Whiten(nn.Module):
    """24 fixed 2x2 filters: Haar patterns of opponent colours, each with both signs.

    On photos the 12 patterns hardly correlate, so scaling each to unit variance whitens them.
    """

    def __init__(self) -> None:
        super().__init__()
        haar = torch.tensor([[1.0, 1], [1, -1]])
        colours = torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]])
        filters = torch.kron(colours, torch.kron(haar, haar)).view(12, 3, 2, 2)
        self.register_buffer("filters", torch.cat([filters, -filters]), persistent=False)
        self.norm = nn.BatchNorm2d(24)

    def forward(self, images: Tensor) -> Tensor:
        # Repeating the last row and column keeps the size, and makes no false edge.
        x = torch.cat([images, images[:, :, -1:]], dim=2)
        x = torch.cat([x, x[:, :, :, -1:]], dim=3)
        return functional.gelu(self.norm(functional.conv2d(x, self.filters)))


def halve(inputs: int, outputs: int) -> nn.Module:
    """A 3x3 convolution at full size, of which every 2x2 patch keeps its largest answer."""
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.GELU())

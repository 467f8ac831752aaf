"""The two networks behind fixed first steps that make spoiled images more like clean ones.

None of these steps has a parameter, and both networks get the same ones.
"""

import math
from typing import Any

import torch
from cnn import CNN
from layers import Whiten
from torch import Tensor, nn
from torch.nn import functional
from vit import ViT

PATCH, STRIDE = 4, 2  # pixels
THRESHOLD = 3  # in standard deviations of the noise
LEAST_DEVIATION = 0.03  # of a normalised image, so that a blank one stays blank


def cosines(size: int) -> Tensor:
    """(size, size): the orthonormal basis of the discrete cosine transform, flattest first."""
    frequencies, places = torch.arange(size)[:, None], torch.arange(size) + 0.5
    return functional.normalize(torch.cos(math.pi * frequencies * places / size), dim=1)


class Denoise(nn.Module):
    """Shrinks the cosine coefficients of overlapping patches, as in Yu and Sapiro (2011).

    Photos have almost none of the finest pattern in their two colour channels, so that pattern
    measures each image's noise, and a clean image passes nearly unchanged. Grey noise goes unseen.
    """

    def __init__(self) -> None:
        super().__init__()
        patterns = torch.kron(cosines(PATCH), cosines(PATCH))[1:]  # a patch's mean is kept
        filters = patterns.view(-1, 1, PATCH, PATCH).repeat(3, 1, 1, 1)
        self.register_buffer("filters", filters, persistent=False)
        self.register_buffer("colours", cosines(3).view(3, 3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """(batch, 3, size, size) in and out. The size is even."""
        margin = PATCH - STRIDE
        opponents = functional.conv2d(images, self.colours)
        padded = functional.pad(opponents, [margin] * 4, mode="reflect")
        coefficients = functional.conv2d(padded, self.filters, stride=STRIDE, groups=3)

        finest = coefficients.unflatten(1, (3, -1))[:, 1:, -1]
        variance = finest.square().mean(dim=(1, 2, 3), keepdim=True)
        strength = coefficients.square() / (THRESHOLD**2 * variance + 1e-6)
        noise = coefficients / (1 + strength.square())

        noise = functional.conv_transpose2d(
            noise, self.filters, stride=STRIDE, padding=margin, groups=3
        )
        overlap = (PATCH // STRIDE) ** 2
        return images - functional.conv2d(noise, self.colours.transpose(0, 1)) / overlap


class EvenContrast(nn.Module):
    """Gives every image the same standard deviation about its own mean colour."""

    def forward(self, images: Tensor) -> Tensor:
        colour = images.mean(dim=(2, 3), keepdim=True)
        detail = images - colour
        variance = detail.square().mean(dim=(1, 2, 3), keepdim=True)
        return colour + detail / (variance + LEAST_DEVIATION**2).sqrt()


def guard(
    network: nn.Module, denoise: bool = True, even_contrast: bool = True, floor: float = 0.075
) -> nn.Sequential:
    """Whitening magnifies no pattern by more than 1 / `floor`, however faint it is in photos."""
    (whiten,) = (layer for layer in network.modules() if isinstance(layer, Whiten))
    whiten.filters /= torch.linalg.vector_norm(whiten.filters, dim=(1, 2, 3), keepdim=True)
    whiten.norm.eps += floor**2
    return nn.Sequential(
        Denoise() if denoise else nn.Identity(),
        EvenContrast() if even_contrast else nn.Identity(),
        network,
    )


def cnn(num_classes: int, **steps: Any) -> nn.Module:
    return guard(CNN(num_classes), **steps)


def vit(num_classes: int, image_size: int = 32, **steps: Any) -> nn.Module:
    return guard(ViT(num_classes, image_size), **steps)

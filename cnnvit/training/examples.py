"""A split's images for the loop: in memory if they are few, else read a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cnnvit.data.dataset import Split

RESIDENT_BYTES = 2**28
GPU_SHARE = 0.2  # of its free memory
UPLOAD = 512  # images at a time


@dataclass(frozen=True)
class Streamed:
    """Answers the three calls that the loop makes of a tensor of images."""

    stored: Split
    device: torch.device | str = "cpu"

    def to(self, device: torch.device) -> "Images":
        """A GPU takes them all if it has room, since reading a batch would make it wait."""
        count, size = len(self.stored), self.stored.size
        room = GPU_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        if count * 3 * size**2 > room:
            return replace(self, device=device)
        whole = torch.empty((count, size, size, 3), dtype=torch.uint8, device=device)
        for part, images in zip(whole.split(UPLOAD), self.split(UPLOAD), strict=True):
            part.copy_(images)
        return whole

    def __getitem__(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self.stored[rows.cpu().numpy()].images).to(self.device)

    def split(self, batch_size: int) -> Iterator[Tensor]:
        return map(self.__getitem__, torch.arange(len(self.stored)).split(batch_size))


Images = Tensor | Streamed  # uint8, (count, size, size, 3)
Examples = tuple[Images, Tensor]  # with their labels


def examples(split: Split) -> Examples:
    few = len(split) * 3 * split.size**2 <= RESIDENT_BYTES
    images = torch.from_numpy(split.images) if few else Streamed(split)
    return images, torch.from_numpy(split.labels)

"""An MLP-Mixer (Tolstikhin et al., 2021): one MLP mixes the patches, the next their channels."""

from torch import Tensor, nn


def mlp(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class Block(nn.Module):
    def __init__(self, patches: int, width: int, patch_mlp: int, channel_mlp: int) -> None:
        super().__init__()
        self.patch_norm, self.mix_patches = nn.LayerNorm(width), mlp(patches, patch_mlp)
        self.channel_norm, self.mix_channels = nn.LayerNorm(width), mlp(width, channel_mlp)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix_patches(self.patch_norm(x).mT).mT
        return x + self.mix_channels(self.channel_norm(x))


class Mixer(nn.Module):
    def __init__(
        self,
        num_classes: int,
        image_size: int,
        width: int = 128,
        depth: int = 6,
        patch_mlp: int = 64,
        channel_mlp: int = 512,
    ) -> None:
        super().__init__()
        sizes = (image_size // 4) ** 2, width, patch_mlp, channel_mlp
        self.embed = nn.Conv2d(3, width, 4, stride=4)
        self.blocks = nn.Sequential(*(Block(*sizes) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.blocks(self.embed(images).flatten(2).mT)
        return self.head(self.norm(x).mean(dim=1))

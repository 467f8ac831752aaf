"""CIFAR-C-style corruptions (Hendrycks and Dietterich, 2019) and plain Gaussian noise.

A corrupted image depends on its own pixels and the condition alone, so any subset of a test
set, in any order and at any batch size, meets the same corruptions.

The parameters are CIFAR-C's, but scores are not comparable with its leaderboard:

- Its generator was unseeded, so the random draws differ.
- Its fifteenth family, frost, needs photographs and is absent.
- It truncates to 8 bits, which darkens by half a level, and does so midway through glass blur
  and snow too. Here the result is rounded, once.
"""

from cnnvit.data.corruptions.families import FAMILIES, SEVERITIES, Family, corrupt
from cnnvit.data.corruptions.noise import add_noise, noise_field

__all__ = ["FAMILIES", "SEVERITIES", "Family", "add_noise", "corrupt", "noise_field"]

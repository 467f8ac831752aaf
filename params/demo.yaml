# `paper`'s two models and three seeds on the 1,797 handwritten digits that scikit-learn ships.
# Needs no download, and costs a minute or two on 2 CPU cores.
extends: paper
title: A CNN against a ViT on handwritten digits
note: A demonstration on 8-pixel digits enlarged to 16 pixels. It says nothing about photographs.
data: digits
budget: {tolerance: 0.05}  # the models are matched at 32 pixels, and a little apart at 16
recipe:
  image_size: 16
  epochs: 6
  batch_size: 32
  lr: 1e-3
  warmup_fraction: 0.15
  crop_padding: 0
  flip: false  # a mirrored digit is not that digit
  mean: [0.3, 0.3, 0.3]
  std: [0.3, 0.3, 0.3]
evaluation: {robustness_images: 100, adaptation_images: 256}

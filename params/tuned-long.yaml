# `tuned` for 50 epochs, with a matched ViT that has a convolutional stem: 9 runs.
# It has not been run, and its recipe is not tuned for this length. It needs a GPU, or about a day
# on 2 CPU cores with bf16.
extends: tuned
title: A CNN against two ViTs, trained longer
search: null
models:
  stem-vit: {model: vit, label: Stem ViT, recipe: {lr: 3e-3}, args: {stem: [16, 40, 96], depth: 6, mlp_width: 312, dropout: 0}}
recipe: {epochs: 50, weight_decay: 0.1, crop_padding: 4}

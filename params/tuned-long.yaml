extends: tuned
title: A CNN against two ViTs, trained longer
search: null
models:
  cnn: {recipe: {lr: 6e-3}}
  vit: {recipe: &vit {lr: 6e-3}}
  stem-vit: {model: vit, label: Stem ViT, recipe: *vit, args: {stem: [16, 40, 96], depth: 6, mlp_width: 312, dropout: 0}}
recipe: {epochs: 50, batch_size: 256, crop_padding: 4}

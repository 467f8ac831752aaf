extends: paper
title: A CNN against a ViT, tuned equally
baseline: paper
models:
  vit: {args: {dropout: 0}}
recipe:
  epochs: 10
  optimiser: muon
  decay: linear
  label_smoothing: 0.1
  crop_padding: 2
search:
  lr: [6e-3, 1.2e-2]
  weight_decay: [0.1, 0.3]
evaluation: {corruptions: false, exports: []}

# `paper`'s two networks with Muon for 10 epochs: four trials each, then the winners on two more
# seeds. Its 12 runs cost about four hours on 2 CPU cores with bf16, less the published trials.
extends: paper
title: A CNN against a ViT, tuned equally
baseline: paper
models:
  vit: {args: {dropout: 0}}
recipe:
  epochs: 10
  optimiser: muon
  lr: 6e-3  # for a study that drops the search
  decay: linear
  label_smoothing: 0.1
  crop_padding: 2
search:
  lr: [6e-3, 1.2e-2]
  weight_decay: [0.1, 0.3]
evaluation: {corruptions: false, exports: []}
publish_weights: true

# `paper`'s two networks with Muon for 10 epochs: two trials each, then the winners on two more
# seeds. Its 8 runs cost about two and a half hours on 2 CPU cores with bf16, and evaluation 15 minutes.
extends: paper
title: A CNN against a ViT, tuned equally
note: |-
  Each model's learning rate (CNN 0.006, ViT 0.003) won a pilot between those two, outside the search.

  The study "paper" also chooses the CNN, with other figures. It trains for 100 epochs under a published
  recipe, chooses on test images, and judges calibration without temperature scaling. Without scaling
  the ViT is the better calibrated here, and the CNN there. That is why the table of published findings
  below gives the CNN a smaller margin than the answer does. Latencies are from different machines, so
  compare them only within one report.
baseline: paper
models:
  vit: {args: {dropout: 0}, recipe: {lr: 3e-3}}
recipe:
  epochs: 10
  optimiser: muon
  lr: 6e-3
  decay: linear
  label_smoothing: 0.1
  crop_padding: 2
search:
  weight_decay: [0.1, 0.3]
evaluation: {corruptions: false, exports: []}

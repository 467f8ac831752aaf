# `paper`'s two networks with Muon for 10 epochs: two trials each, then the winners on two more
# seeds. Its 8 runs cost about two and a half hours on 2 CPU cores with bf16, and evaluation 15 minutes.
extends: paper
title: A CNN against a ViT, tuned equally
note: |-
  These are the two networks of the study "paper", trained for 10 epochs with the Muon optimiser. Here
  the ViT has no dropout.

  Both models had the same search over weight decay. Their learning rates, 0.006 for the CNN and 0.003
  for the ViT, come from an earlier trial of both rates on each model.

  The scores are not comparable with those of "paper". This study chooses on validation images, judges
  calibration after temperature scaling, and was timed on a CPU. The table of published findings uses
  unscaled confidence, as the publication does, and so it gives the CNN a smaller margin.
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

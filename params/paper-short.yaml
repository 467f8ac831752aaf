# `paper` cut to 3 of its 100 epochs, on all of CIFAR-100. It proves the pipeline on real data and
# is no reproduction. Costs about 30 minutes on 2 CPU cores with bf16.
extends: paper
title: A CNN against a ViT at matched budgets, shortened
note: >-
  Shortened: 3 epochs in place of the published 100. Both models are far from converged, so
  these figures are not a reproduction and are not comparable with the published ones.
recipe: {epochs: 3}
evaluation: {robustness_images: 1000, target_accuracy: 0.5}

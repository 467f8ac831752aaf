# Matched pairs at three sizes under `tuned`'s recipe: 18 runs, of which the largest six are `tuned`'s.
# Each model has the recipe that won `tuned`'s search. The twelve smaller runs cost about two
# and a half hours on 2 CPU cores without bf16.
extends: tuned
title: A CNN against a ViT at three budgets
note: |-
  Each model has the recipe that won at a million parameters, so the smaller ones are not tuned for their size.

  Two rules choose here. Within a tier the sizes match, so a score weighs accuracy against noise,
  calibration and speed. That is why the faster ViT 60k is taken in its tier, although CNN 60k is more
  accurate on clean images. Across the tiers, accuracy alone chooses. The 1M pair are the runs of the
  study "tuned". The same gap can have another verdict there, since this report corrects for more
  comparisons.
search: null
evaluation: {sweep: [], adaptation_images: 0}
models:
  cnn: null
  vit: null
  cnn-60k: {model: cnn, label: CNN 60k, tier: 60k, recipe: &cnn {weight_decay: 0.3}, args: {widths: [6, 12, 24, 48]}}
  vit-60k: {model: vit, label: ViT 60k, tier: 60k, recipe: &vit {lr: 3e-3, weight_decay: 0.1}, args: {width: 48, depth: 2, mlp_width: 177, dropout: 0}}
  cnn-250k: {model: cnn, label: CNN 250k, tier: 250k, recipe: *cnn, args: {widths: [12, 24, 48, 96]}}
  vit-250k: {model: vit, label: ViT 250k, tier: 250k, recipe: *vit, args: {width: 64, depth: 4, mlp_width: 317, dropout: 0}}
  cnn-1m: {model: cnn, label: CNN 1M, tier: 1M, recipe: *cnn}
  vit-1m: {model: vit, label: ViT 1M, tier: 1M, recipe: *vit, args: {dropout: 0}}

# UNFINISHED: this study has no results. Its search, examples/robust/search.py, has yet to settle the
# models' args and recipes. All else here was fixed before any trial, and before any test image was scored.
# Its six runs will take an estimated two hours on 2 CPU cores with bf16, with their evaluation.
extends: tuned
title: A CNN against a ViT, both trained for noise
note: |-
  These are the two networks of the study "frontier", behind the same fixed first layers and trained
  for 10 epochs with the same kind of noise. Both had the same search, on validation images alone.

  The training images get Gaussian noise, so the noise tests are easy ones. Seven families of
  corruption played no part in training, in the search or in the choice, and they are the harder test.

  The runtime, ONNX Runtime on a CPU, and the weights of the score were fixed before any training.
baseline: paper
search: null
models:
  cnn: {model: "../examples/frontier/guarded.py:cnn"}
  vit: {model: "../examples/frontier/guarded.py:vit", args: {dropout: null}, recipe: null}
recipe:
  batch_size: 256
  lr: 12e-3
  weight_decay: 0.25
  noise: {share: 0.3, sigma: [0.03, 0.18]}
evaluation:
  corruptions: true
  held_out: [glass_blur, motion_blur, snow, fog, elastic_transform, pixelate, jpeg_compression]
  adaptation_images: 0
  exports: [onnx]
selection:
  split: validation
  runtime: onnx
  # Corruptions have no weight, since their mean includes the held-out families.
  weights: {clean: 0.45, noise: 0.20, calibration: 0.15, latency: 0.10, params: 0.10}

format: 1
title: A stored study
note: Written by cnnvit 0.4.0.
data: digits
seeds: [11]
models:
  cnn: {model: cnn, args: {widths: [4, 8], depths: [1, 1]}, label: CNN}
  own: {model: "nets.py:make"}
recipe:
  epochs: 3
  batch_size: 64
  lr: 1e-2
  weight_decay: 0.01
  warmup_fraction: 0.1
  clip_norm: 2
  image_size: 8
  crop_padding: 1
  flip: false
  mean: [0.3, 0.3, 0.3]
  std: [0.3, 0.3, 0.3]
  validation_fraction: 0.1
  split_seed: 1
  resized_crop: {scale: [0.9, 1], ratio: [0.9, 1.1]}
  jitter: {brightness: 0.1, contrast: 0.1, saturation: 0.1, hue: 0.01}
  label_smoothing: 0.1
  patience: 2
  tie_break: macro_f1
  deterministic: true
evaluation:
  batch_size: 128
  noise_sigma: 0.1
  sweep: [0, 0.2]
  corruptions: false
  robustness_images: 40
  adaptation_images: 128
  target_accuracy: 0.8
  timing: {warmups: 1, repeats: 5, threads: 1}
  exports: [onnx]
selection:
  split: validation
  runtime: onnx
  max_params: 100_000
  weights: {clean: 0.8, noise: 0.1, calibration: 0.1}
  reference: {latency_ms: 1, params: 1000}
skip_broken: false
publish_weights: true

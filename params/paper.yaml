# A CNN against a ViT at matched budgets on CIFAR-100: the published protocol in full.
# Its six runs are published with their weights, so running it only times them. With --retrain it
# costs about 12 hours on 2 CPU cores with bf16, and over twice that without. On an H100 its
# training steps take 7 minutes.
title: A CNN against a ViT at matched budgets
note: |-
  This repeats a published comparison. Its recipe of 100 epochs is not the best one for either model.

  As the publication appears to do, this study chooses on test images, and judges calibration without
  temperature scaling. The study "tuned" gets higher accuracy from the same two designs in 10 epochs,
  and "frontier" has better networks of about the same size.
data: cifar100
seeds: [11, 29, 47]
models:
  cnn: {model: cnn, label: CNN}
  vit: {model: vit, label: ViT}
budget: {tolerance: 0.01}
recipe:
  epochs: 100
  batch_size: 128
  lr: 3e-4
  weight_decay: 0.05
  warmup_fraction: 0.05
  clip_norm: 1
  image_size: 32
  crop_padding: 4
  flip: true
  mean: [0.5071, 0.4867, 0.4408]
  std: [0.2675, 0.2565, 0.2761]
  validation_fraction: 0.1
  split_seed: 4771
evaluation:
  batch_size: 256
  noise_sigma: 0.15
  timing: {warmups: 10, repeats: 50}
selection:
  split: test  # as the publication appears to; a study that extends this one uses validation data
  max_params: 1100000
  weights: {clean: 0.45, noise: 0.20, calibration: 0.15, latency: 0.10, params: 0.10}
publish_weights: true
published:
  source: '"Comparing CNNs and Vision Transformers under matched resource budgets on CIFAR-100"'
  setting: Tesla T4, PyTorch 2.11, CUDA 12.8, mixed precision
  claims:
    - {measure: clean, models: [cnn, vit], figure: 0.0534}
    - {measure: noise, models: [vit, cnn], figure: 0.0787}
    - {measure: classes_at_zero, models: cnn, figure: [62, 55, 74]}
    - {measure: classes_at_zero, models: vit, figure: [22, 24, 21]}
    - {measure: nll, models: [vit, cnn]}
    - {measure: brier, models: [vit, cnn]}
    - measure: ece
      models: [cnn, vit]
      figure: 0.018  # recovered from the scores
      cause: >-
        Likely our ViT's dropout of 0.1, a choice of ours where the publication is silent. That ViT
        overfits: its validation loss is least near epoch 50, and has risen by about 0.16 at the kept
        epoch, against 0.04 for the CNN. In further full runs on a GPU, its ECE was 0.184 without
        dropout, 0.164 at 0.1, and 0.090 at 0.3 (one seed), against the CNN's 0.134. So a dropout
        between 0.1 and 0.3 could give the published gap. Binning and the precision of scoring are not
        the cause, as equal-mass bins and mixed precision each move a run's ECE by under 0.002.
    - {measure: best_epoch, models: cnn, figure: [76, 100]}
    - {measure: best_epoch, models: vit, figure: [81, 98]}
    - measure: latency_ratio
      models: [vit, cnn]
      figure: 3.3
      cause: &hardware >-
        The hardware. On one small image a GPU mostly waits for each operator to be launched, and in
        mixed precision our ViT runs 236 operators to the CNN's 81, casts included. That is 2.9 times
        as many, between our ratio on an H100 and the published one on a T4. A CUDA graph launches them
        all at once, and brings the ratio to 1.5. On a CPU it depends on the runtime, as this report's
        table of runtimes shows.
    - {measure: latency_part, models: [cnn, vit], figure: 0.0701, cause: *hardware}
    - {measure: score, models: cnn, figure: 0.6136, cause: *hardware}
    - {measure: score, models: vit, figure: 0.5383, cause: *hardware}
    - {measure: score, models: [cnn, vit], figure: 0.0753, cause: *hardware}
    - measure: other_parts
      models: [cnn, vit]
      figure: 0.0052
      cause: The reversed gap in ECE, which at its weight accounts for 0.0067 of the difference.

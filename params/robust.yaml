# `frontier`'s networks, trained for noise. examples/robust/search.py settled the models' args and recipes.
# Its six runs take about 70 minutes on 2 CPU cores with bf16, and their evaluation 50 more.
extends: tuned
title: A CNN against a ViT, both trained for noise
note: |-
  The ViT's lead under noise does not survive equal treatment. In the published runs, where both
  networks train on noise, the CNN is level with it or slightly ahead on noisy images. The CNN leads
  on clean images, and on corruptions that neither was trained for.

  These are the two networks of the study "frontier", behind the same fixed first layers and trained
  for 10 epochs with the same kind of noise. Both had the same search, on validation images alone.
  Against that study, each gives up 2 to 3 points on clean images and gains over 50 on noisy ones.

  The training images get Gaussian noise, so the noise tests are easy ones. Seven families of
  corruption played no part in training, in the search or in the choice, and they are the harder test.
  Both networks beat those of the study "paper" on six of them, but its ViT is still the best under
  glass blur.

  The runtime, ONNX Runtime on a CPU, and the weights of the score were fixed before any training.
  The runtime matters, since in PyTorch the two scores tie.
baseline: paper
search: null
models:
  cnn: {model: "../examples/frontier/guarded.py:cnn", args: {floor: 0}}
  vit:
    model: "../examples/frontier/guarded.py:vit"
    args: {dropout: null}
    recipe: {lr: null, weight_decay: 0.12}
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
appendix:
  - question: What was each change worth?
    text: |-
      Both networks start with two fixed steps that have no parameters. One measures an image's noise
      and filters it out, and the other gives every image the same contrast. The whitening layer that
      follows may have a limit on how far it magnifies faint patterns.

      Each family had the same 8 trials, on validation images alone: 4 of four epochs, and then 4 of
      ten. They took 1,032 TFLOPs for the CNN and 1,034 for the ViT. A trial made one change to its
      family's best trial so far, which was kept if it raised the trial's score. That score is 60%
      clean top-1, 20% noisy top-1, and 20% top-1 under the seven families that are not held out: three kinds
      of noise, defocus and zoom blur, brightness and contrast. The last change was picked after the other trials had been seen.

      The CNN kept only the unlimited whitening, and the ViT only the lower weight decay. The
      denoising step helps on clean images rather than on noisy ones, so the accuracy under noise
      comes from training with it. Equalising the contrast costs a little on both, but without it each
      network loses over 35 points on faded images.
    table:
      - [Trial, Change, CNN clean, CNN noisy, CNN score, ViT clean, ViT noisy, ViT score]
      - [2, No denoising, -1.1, 0.6, -0.4, -2.4, -0.3, -1.5]
      - [3, No limit on whitening, 0.2, 0.2, 0.1, -0.5, -0.4, -0.4]
      - [4, No equalising of contrast, 0.4, 0.2, -0.6, 0.4, 1.4, -0.3]
      - [6, Half the batch size and two thirds of the learning rate, -0.8, -1.1, -0.9, -0.2, -0.2, -0.2]
      - [7, Noise on 15% of images in place of 30%, 0.3, -3.6, -0.8, 0.4, -3.1, -0.6]
      - [8, Half the weight decay, -0.1, 0.0, 0.0, 1.0, 1.0, 1.0]
    caption: >-
      Points of validation top-1 and of the trial's score that each change gained, with one seed, so
      under a point may be luck. Trials 1 and 5 are the starting points at four epochs and at ten.
      examples/robust/trials.csv has them all.

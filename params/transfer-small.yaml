# `transfer` with smaller models and images, for 5 epochs. Its 12 runs take under two minutes of
# training steps on an H100.
extends: transfer
title: A pretrained CNN against a pretrained ViT, reduced
note: |-
  Reduced to 96 pixels and five epochs, so the twins from scratch are far from trained. If your images are
  at all noisy, take DeiT-Tiny: at σ = 0.025 it keeps 78%, and EfficientNet-B0 35%.

  The publication behind the study "paper" planned this comparison but did not run it, so there are no
  published figures to check. As in "paper", the CNN leads on clean images and the ViT under noise, both with pretraining
  and without it.

  Both checkpoints were pretrained on ImageNet-1K alone, at 224 pixels: timm's efficientnet_b0.ra_in1k
  with RandAugment, and DeiT's deit_tiny_patch16_224.fb_in1k with its own strong augmentation and no
  distillation. DeiT-Tiny has a third more parameters and three times the MACs, and both have one
  untuned recipe.

  Noise is added after the images are enlarged from 32 pixels, so it is finer than in the study "paper",
  and the two studies' noisy figures cannot be compared. The runs were trained on a GPU, and timed on a
  CPU.
models:
  cnn: {model: "timm:efficientnet_b0", weights: ra_in1k, label: EfficientNet-B0}
  vit: {model: "timm:deit_tiny_patch16_224", weights: fb_in1k, label: DeiT-Tiny}
  cnn-scratch: {model: "timm:efficientnet_b0", label: EfficientNet-B0 scratch}
  vit-scratch: {model: "timm:deit_tiny_patch16_224", label: DeiT-Tiny scratch}
budget: null
recipe:
  epochs: 5
  batch_size: 128
  lr: 5e-4
  image_size: 96
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
evaluation: {batch_size: 256, corruptions: false, adaptation_images: 0, exports: []}

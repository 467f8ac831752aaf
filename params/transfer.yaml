# A CNN and a ViT of like size, pretrained on ImageNet-1K alone, each beside its twin from random
# weights, on CIFAR-100: 12 runs. It needs a GPU. It has not been run.
title: A pretrained CNN against a pretrained ViT
note: The two checkpoints were made with different recipes, and enlarging small images adds no detail.
data: cifar100
seeds: [11, 29, 47]
models:
  cnn: {model: "timm:resnet50", weights: a1_in1k, label: ResNet50}
  vit: {model: "timm:deit_small_patch16_224", weights: fb_in1k, label: DeiT-S}
  cnn-scratch: {model: "timm:resnet50", label: ResNet50 scratch}
  vit-scratch: {model: "timm:deit_small_patch16_224", label: DeiT-S scratch}
budget: {tolerance: 0.15}
recipe:
  epochs: 20
  batch_size: 64
  lr: 2e-4
  label_smoothing: 0.1
  image_size: 224
  crop_padding: 0
  resized_crop: {scale: [0.8, 1], ratio: [0.9, 1.1]}
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  split_seed: 4771  # the validation images of `paper`
evaluation: {batch_size: 64, robustness_images: 1000, adaptation_images: 512}

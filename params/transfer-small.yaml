extends: transfer
title: A pretrained CNN against a pretrained ViT, reduced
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

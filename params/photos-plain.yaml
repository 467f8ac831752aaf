# Three small pretrained models, each fine-tuned with every seed, and no screen. It takes hours.
title: Small pretrained models on your photos
data: ../photos
seeds: [1, 2, 3]
models:
  mobilenet: {model: "torchvision:mobilenet_v3_small", weights: IMAGENET1K_V1, label: MobileNetV3-Small}
  efficientnet: {model: "torchvision:efficientnet_b0", weights: IMAGENET1K_V1, label: EfficientNet-B0}
  resnet: {model: "torchvision:resnet18", weights: IMAGENET1K_V1, label: ResNet18}
recipe:
  epochs: 15
  patience: 5
  tie_break: macro_f1
  batch_size: 32
  lr: 3e-4
  weight_decay: 1e-4
  image_size: 160
  crop_padding: 0
  resized_crop: {scale: [0.6, 1], ratio: [0.8, 1.25]}
  jitter: {brightness: 0.15, contrast: 0.15, saturation: 0.15}
  mean: [0.485, 0.456, 0.406]  # ImageNet's, which these weights expect
  std: [0.229, 0.224, 0.225]
  validation_fraction: 0.2
evaluation: {batch_size: 64, robustness_images: 200, adaptation_images: 256}

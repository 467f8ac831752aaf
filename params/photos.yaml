# From your images to the right pretrained model: cnnvit run photos --data ./my-photos
# All these models are screened. Add any that timm or torchvision has, or remove one with `NAME: null`.
title: Which pretrained model suits these photos?
data: ../photos
screen: {finalists: 2, larger_size: 256}
seeds: [1, 2, 3]   # the later ones run only while the choice is close
models:
  mobilenet:
    model: timm:mobilenetv3_small_100
    weights: lamb_in1k
    label: MobileNetV3-Small
    licence: Apache-2.0
  mobilenet-v4:
    model: timm:mobilenetv4_conv_small
    weights: e2400_r224_in1k
    label: MobileNetV4-Small
    licence: Apache-2.0
  mobilenet-large:
    model: timm:mobilenetv3_large_100
    weights: ra_in1k
    label: MobileNetV3-Large
    licence: Apache-2.0
  efficientnet:
    model: timm:efficientnet_b0
    weights: ra_in1k
    label: EfficientNet-B0
    licence: Apache-2.0
  resnet:
    model: timm:resnet18
    weights: tv_in1k
    label: ResNet18
    licence: BSD-3-Clause
  resnet50:
    model: timm:resnet50
    weights: a1_in1k
    label: ResNet50
    licence: Apache-2.0
  vit-tiny:
    model: timm:vit_tiny_patch16_224
    weights: augreg_in21k_ft_in1k
    label: ViT-Tiny
    licence: Apache-2.0
    recipe: {lr: 2e-4}
  vit-small:
    model: timm:vit_small_patch16_224
    weights: augreg_in21k_ft_in1k
    label: ViT-Small
    licence: Apache-2.0
    recipe: {lr: 2e-4}
  convnext:
    model: timm:convnext_tiny
    weights: fb_in22k
    label: ConvNeXt-Tiny
    licence: Apache-2.0
    recipe: {lr: 2e-4}
  dinov2:
    model: timm:vit_small_patch14_dinov2
    weights: lvd142m
    label: DINOv2-Small
    licence: Apache-2.0
    recipe: {lr: 5e-5}
recipe:   # of the last layers' fine-tuning. Each model is fed its checkpoint's own mean and deviation
  epochs: 3
  batch_size: 16
  lr: 1e-3
  warmup_fraction: 0.1
  weight_decay: 0.01
  image_size: 160
  crop_padding: 0
  resized_crop: {scale: [0.7, 1], ratio: [0.8, 1.25]}
  validation_fraction: 0.2
evaluation:   # the least that a choice needs. `cnnvit export` makes and scores the ONNX file
  batch_size: 8
  noise_images: 0
  robustness_images: 200
  sweep: []
  corruptions: false
  adaptation_images: 0
  exports: []

# `lightweight` reduced until it fits 2 CPU cores: about 75 minutes with bf16.
# Its two subsets are not shipped: give your own with --data, once for each.
extends: lightweight
title: Four lightweight CNNs, reduced
note: |-
  This checks the orderings of a published benchmark of seven lightweight CNNs, which the study
  "lightweight" describes in full. It is reduced to fit a CPU, so its accuracies are not comparable with
  the published ones.

  This study has 96 pixels in place of 224, 12 epochs in place of 20, and subsets of 10,000 training images.
  All checkpoints are from ImageNet-1K. ResNet18's is torchvision's, as published, and the other three
  are timm's, made with other recipes. SqueezeNet, ShuffleNetV2 and EfficientNetV2-S are left out,
  so the published findings on them are not tested.

  The subsets are of CIFAR-10 (Alex Krizhevsky, Vinod Nair, Geoffrey Hinton and the students who
  labelled it) and of Tiny ImageNet (Stanford's CS231n, from ImageNet and its labellers). Tiny ImageNet
  comes from ImageNet, which flatters pretraining. Our runs shared their machine with other
  work while they trained, so do not compare their training speeds.
data: [../data/cifar10-subset, ../data/tiny-imagenet-subset.zip]
models:
  squeezenet: null
  shufflenet: null
  efficientnet-v2: null
  mobilenet-v3: {model: "timm:mobilenetv3_small_100", weights: lamb_in1k}
  mobilenet-v2: {model: "timm:mobilenetv2_100", weights: ra_in1k}
  efficientnet-b0: {model: "timm:efficientnet_b0", weights: ra_in1k}
  resnet18: {weights: "timm:resnet18.tv_in1k"}
  mobilenet-v3-scratch: {model: "timm:mobilenetv3_small_100"}
  efficientnet-b0-scratch: {model: "timm:efficientnet_b0"}
recipe: {epochs: 12, image_size: 96, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
evaluation:
  corruptions: false
  sweep: []
  adaptation_images: 0
  target_accuracy: 0.8
  exports: []
published:
  source: a benchmark of seven lightweight CNNs
  setting: the full data sets at 224 pixels, of which only the orderings are claimed here
  claims:
    # EfficientNet-B0 is in the Pareto set, so it beats the smaller models.
    - {measure: clean, models: [efficientnet-b0, mobilenet-v3, mobilenet-v2]}
    - {measure: clean, models: [efficientnet-b0, efficientnet-b0-scratch]}
    - {measure: clean, models: [mobilenet-v3, mobilenet-v3-scratch]}
    - {data: cifar10-subset, measure: clean, models: [efficientnet-b0, resnet18]}

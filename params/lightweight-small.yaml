# `lightweight` reduced until it fits 2 CPU cores: a little over an hour without bf16.
# Its two subsets are not shipped: give your own with --data, once for each.
extends: lightweight
title: Seven lightweight CNNs, reduced
note: |-
  Reduced until it fits a CPU, so not comparable with the published table. Only one model is pretrained.

  It has 64 pixels in place of 224, 3 epochs in place of 20, and subsets of 10,000 training images. So
  the choice shows what pretraining gives in a short run, not which design is best. The subsets are of
  CIFAR-10 (Alex Krizhevsky, Vinod Nair, Geoffrey Hinton and the students who labelled it) and of Tiny
  ImageNet (Stanford's CS231n, from ImageNet and its labellers). Tiny ImageNet comes from ImageNet,
  which flatters pretraining. The published runs shared their machine with other work while they
  trained, so do not compare their training speeds.
data: [../data/cifar10-subset, ../data/tiny-imagenet-subset.zip]
models:
  squeezenet: {weights: null}
  shufflenet: {weights: null}
  mobilenet-v3: {weights: null}
  mobilenet-v2: {weights: null}
  efficientnet-b0: {weights: null}
  resnet18: {weights: null}
  efficientnet-v2: {weights: null}
  mobilenet-v3-scratch: null
  efficientnet-b0-scratch: null
  resnet18-pretrained:
    model: "torchvision:resnet18"
    weights: "timm:resnet18.a1_in1k"
    label: ResNet18 pretrained
recipe: {epochs: 3, image_size: 64, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
evaluation:
  corruptions: false
  robustness_images: 200
  adaptation_images: 0
  target_accuracy: 0.8
  exports: []

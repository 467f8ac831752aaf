# Two of `lightweight`'s 27 runs, at its full protocol on all of CIFAR-100. Each takes 100 seconds of
# training steps on an H100, or about three hours on one CPU core with bf16.
extends: lightweight
title: MobileNetV3-Small on CIFAR-100, pretrained and from scratch
note: |-
  This checks 2 of the 27 runs of a published benchmark of seven lightweight CNNs, which the study
  "lightweight" describes in full. It follows that protocol, but with timm's network and checkpoint in
  place of torchvision's.

  The checkpoint, timm's mobilenetv3_small_100.lamb_in1k, was pretrained on ImageNet-1K. With it, pretraining
  gains more top-5 than was published. Likely causes are its newer recipe, and timm's initial weights:
  after 20 epochs the twin from scratch has not yet fitted its training images. We have tested neither.

  Images are enlarged from 32 to 224 pixels before any noise is added. The runs were trained on a GPU,
  and timed on a CPU.
data: cifar100
published: lightweight
models:
  squeezenet: null
  shufflenet: null
  mobilenet-v2: null
  efficientnet-b0: null
  resnet18: null
  efficientnet-v2: null
  efficientnet-b0-scratch: null
  mobilenet-v3: {model: "timm:mobilenetv3_small_100", weights: lamb_in1k}
  mobilenet-v3-scratch: {model: "timm:mobilenetv3_small_100"}
recipe: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
evaluation: {corruptions: false, sweep: [], adaptation_images: 0, exports: []}

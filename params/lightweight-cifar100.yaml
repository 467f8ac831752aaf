# Three of `lightweight`'s 27 runs, at its full protocol on all of CIFAR-100. It needs a GPU,
# and has not been run.
extends: lightweight
title: MobileNetV3-Small and ResNet18 on CIFAR-100, at the full protocol
note: MobileNetV3-Small is timm's network and checkpoint, where the publication has torchvision's.
data: cifar100
published: lightweight
models:
  squeezenet: null
  shufflenet: null
  mobilenet-v2: null
  efficientnet-b0: null
  efficientnet-v2: null
  efficientnet-b0-scratch: null
  mobilenet-v3: {model: "timm:mobilenetv3_small_100", weights: lamb_in1k}
  mobilenet-v3-scratch: {model: "timm:mobilenetv3_small_100"}
  resnet18: {weights: "timm:resnet18.tv_in1k"}
recipe: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
evaluation: {corruptions: false, sweep: [], adaptation_images: 0, exports: []}

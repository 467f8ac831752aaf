# Your study: cnnvit run my-study
# As it stands, it is the demo under another name. Paths start at this file.
extends: demo            # or paper for CIFAR-100, or photos for pretrained models on your images
title: My study
seeds: [11, 29, 47]

# data: ../my-photos     # class folders, or a table of labels; `cnnvit data PATH` audits it

# budget: null           # for models whose sizes are not matched: accuracy then chooses
# models:                # added to those of the study above
#   vit: null            # removes one
#   resnet: {model: "torchvision:resnet18"}
#   mine: {model: "nets.py:make", args: {width: 64}}   # calls make(num_classes=..., width=64)

# recipe: {epochs: 20, lr: 1e-3}
# selection: {max_params: null, max_latency_ms: 10}

# Seven lightweight CNNs fine-tuned on three data sets, two of them from scratch too: the published
# protocol in full, 27 runs. It needs a GPU, and 50 GB of disk for the cache. It has not been run.
title: Seven lightweight CNNs, fine-tuned
note: >-
  Tiny ImageNet comes from ImageNet, which flatters pretraining. The checkpoints were made with
  different recipes, and enlarging small images adds no detail.
data: [cifar10, cifar100, tiny-imagenet]
seeds: [42]
models:
  squeezenet: {model: "torchvision:squeezenet1_1", weights: IMAGENET1K_V1, label: SqueezeNet 1.1}
  shufflenet: {model: "torchvision:shufflenet_v2_x1_0", weights: IMAGENET1K_V1, label: ShuffleNetV2}
  mobilenet-v3: {model: "torchvision:mobilenet_v3_small", weights: IMAGENET1K_V1, label: MobileNetV3-Small}
  mobilenet-v2: {model: "torchvision:mobilenet_v2", weights: IMAGENET1K_V2, label: MobileNetV2}
  efficientnet-b0: {model: "torchvision:efficientnet_b0", weights: IMAGENET1K_V1, label: EfficientNet-B0}
  resnet18: {model: "torchvision:resnet18", weights: IMAGENET1K_V1, label: ResNet18}
  efficientnet-v2: {model: "torchvision:efficientnet_v2_s", weights: IMAGENET1K_V1, label: EfficientNetV2-S}
  mobilenet-v3-scratch: {model: "torchvision:mobilenet_v3_small", label: MobileNetV3-Small scratch}
  efficientnet-b0-scratch: {model: "torchvision:efficientnet_b0", label: EfficientNet-B0 scratch}
recipe:
  epochs: 20
  patience: 5
  tie_break: macro_f1
  batch_size: 32
  lr: 3e-4
  weight_decay: 1e-4
  warmup_fraction: 0
  label_smoothing: 0.1
  clip_norm: 1
  image_size: 224
  crop_padding: 0
  resized_crop: {scale: [0.8, 1], ratio: [0.9, 1.1]}
  flip: true
  jitter: {brightness: 0.15, contrast: 0.15, saturation: 0.15, hue: 0.05}
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  validation_fraction: 0.1
  split_seed: 42
  deterministic: true
evaluation: {batch_size: 64, robustness_images: 1000, adaptation_images: 512}
published:
  source: a benchmark of seven lightweight CNNs
  setting: one seed, in mixed precision
  claims:
    # SqueezeNet is last, and three models beat every smaller one, so they are in the Pareto set.
    - measure: clean
      models: [squeezenet, shufflenet, mobilenet-v3, mobilenet-v2, efficientnet-b0, resnet18, efficientnet-v2]
      order: lower
    - {measure: clean, models: [shufflenet, squeezenet]}
    - {measure: clean, models: [mobilenet-v3, squeezenet, shufflenet]}
    - {measure: clean, models: [efficientnet-b0, squeezenet, shufflenet, mobilenet-v3, mobilenet-v2]}
    # Pretraining helps everywhere.
    - {measure: clean, models: [efficientnet-b0, efficientnet-b0-scratch]}
    - {measure: clean, models: [mobilenet-v3, mobilenet-v3-scratch]}
    - {data: cifar10, measure: clean, models: efficientnet-v2, figure: 0.9757}
    - {data: cifar10, measure: clean, models: efficientnet-b0, figure: 0.9735}
    - {data: cifar10, measure: clean, models: resnet18, figure: 0.9652}
    - {data: cifar10, measure: top5, models: [efficientnet-b0, efficientnet-b0-scratch], figure: 0.0042}
    - {data: cifar10, measure: top5, models: [mobilenet-v3, mobilenet-v3-scratch], figure: 0.0047}
    - {data: cifar10, measure: clean, models: efficientnet-b0-scratch, figure: [0.88, 1]}
    - {data: cifar10, measure: clean, models: mobilenet-v3-scratch, figure: [0.88, 1]}
    - {data: cifar100, measure: clean, models: efficientnet-v2, figure: 0.8698}
    - {data: cifar100, measure: clean, models: efficientnet-b0, figure: 0.8613}
    - {data: cifar100, measure: clean, models: resnet18, figure: 0.8253}
    - {data: cifar100, measure: top5, models: efficientnet-b0, figure: 0.9729}
    - {data: cifar100, measure: top5, models: efficientnet-v2, figure: 0.9669}
    - {data: cifar100, measure: top5, models: [efficientnet-b0, efficientnet-b0-scratch], figure: 0.0543}
    - {data: cifar100, measure: top5, models: [mobilenet-v3, mobilenet-v3-scratch], figure: 0.0974}
    - {data: tiny-imagenet, measure: clean, models: efficientnet-v2, figure: 0.7873}
    - {data: tiny-imagenet, measure: clean, models: efficientnet-b0, figure: 0.7808}
    - {data: tiny-imagenet, measure: top5, models: efficientnet-b0, figure: 0.9242}
    - {data: tiny-imagenet, measure: top5, models: efficientnet-v2, figure: 0.9179}
    - {data: tiny-imagenet, measure: top5, models: [efficientnet-b0, efficientnet-b0-scratch], figure: 0.119}
    - {data: tiny-imagenet, measure: top5, models: [mobilenet-v3, mobilenet-v3-scratch], figure: 0.161}

# The best CNN and transformer that a search found within 1.1M parameters and 70M MACs, for 10 epochs.
# The networks are in examples/frontier/. Its six runs take about a minute of training steps on an H100,
# or an estimated 70 minutes on 2 CPU cores with bf16.
extends: tuned
title: A better CNN against a better ViT, within 1.1 million parameters
note: |-
  Even faint noise costs either network about 30 points. For noisy images, see the study "robust".

  These two networks have 14% more parameters than those of the studies "paper" and "tuned". They
  are trained on the same images, with the same split, and judged by the same weighted score.

  Speed is measured in ONNX Runtime on a CPU, which is what a user would ship. That runtime was picked
  after the results were known, and it matters. In PyTorch the ViT is a quarter faster than the CNN,
  so the two scores tie there and the less accurate ViT is ahead. The runs were trained on a GPU.
baseline: tuned
search: null
models:
  cnn: {model: "../examples/frontier/cnn.py:CNN"}
  vit: {model: "../examples/frontier/vit.py:ViT", args: {dropout: null}, recipe: null}
recipe: {batch_size: 256, lr: 12e-3, weight_decay: 0.25}
evaluation: {adaptation_images: 0, exports: [onnx, int8]}
selection: {runtime: onnx}
appendix:
  - question: What was each change worth?
    text: |-
      Each family had 23 trials on validation images alone: 16 of five epochs, and then 7 of ten. They
      took 2,635 TFLOPs for the CNN and 2,648 for the ViT, which together is as much as 29 runs of this
      study, or 282 seconds of training steps on an H100. The test images were scored once, afterwards.

      The CNN has inverted residual blocks. The ViT has a convolutional tokeniser, and 67% of its MACs
      are in its attention blocks, which have no convolution. Both start with fixed filters that whiten
      the image.
    table:
      - [Model, Change, Gain (points), Trial, Against, Epochs]
      - [CNN, "Max pooling in place of strides, kept in the first stage", 4.0, c02, c05, 5]
      - [CNN, Inverted blocks in place of plain ones, 3.0, c17, c19, 10]
      - [CNN, GELU in place of ReLU, 1.7, c02, c04, 5]
      - [CNN, A whitening first layer, 1.4, c02, c03, 5]
      - [CNN, Inverted blocks that start near the identity, 1.4, c15, c11, 5]
      - [CNN, Inverted blocks in the first stage too, 0.4, c20, c17, 10]
      - [CNN, A wide last layer, 0.3, c09, c02, 5]
      - [CNN, More weight decay, 0.3, c21, c20, 10]
      - [CNN, A higher learning rate, 0.2, c16, c02, 5]
      - [ViT, A convolutional tokeniser in place of patches, 6.3, v02, v03, 5]
      - [ViT, A higher learning rate, 2.6, v16, v02, 5]
      - [ViT, Attention that starts local, 2.5, v02, v06, 5]
      - [ViT, A whitening first layer, 1.8, v02, v15, 5]
      - [ViT, Relative positions in place of absolute ones, 0.7, v06, v04, 5]
      - [ViT, A second stage with fewer and wider tokens, 0.6, v12, v02, 5]
      - [ViT, A gated MLP, 0.4, v09, v02, 5]
      - [ViT, More weight decay, 0.4, v21, v18, 10]
    caption: >-
      Validation top-1 of one trial less that of another, with one seed each, so a gain under a point
      may be luck. The gains overlap, and do not add up. Sizes were only roughly matched:
      examples/frontier/trials.csv has every trial's.
  - question: What do 50 epochs give?
    text: >-
      The study "frontier-long" trains the same networks five times as long, with more cropping and
      less weight decay, and without tuning.
    table:
      - [Model, Clean top-1 (%), Noisy top-1 (%)]
      - [CNN, 76.32, 0.99]
      - [ViT, 71.77, 1.74]
    caption: One seed, on the same test images.
  - question: What do others reach with this budget?
    text: >-
      We did not measure these figures. Both come from far longer training, of networks with under
      half the parameters.
    table:
      - [Network, Top-1 (%), Epochs, Parameters (millions), MACs (millions), Source]
      - ["CCT-4/3x2, a transformer", 70.46, 200, 0.48, 46, SHI-Labs/Compact-Transformers]
      - ["Inverted residuals, chosen on test images", 80.07, 600, 0.46, 37, Kthyeon/micronet_neurips_challenge]
    caption: On CIFAR-100's test images, and not measured by us. The sources are GitHub repositories.

# The smallest study with a screen. Random features stand in for pretrained ones, so nothing is downloaded.
extends: tiny.yaml
screen: {finalists: 1}
models:
  cnn: {args: {widths: [64], depths: [1]}, licence: MIT}
  vit: {args: {width: 2, heads: 1, mlp_width: 2}}
  large: {model: cnn}
evaluation: {noise_images: 20, sweep: [], corruptions: false, adaptation_images: 0, exports: []}
selection: {max_params: 200000}

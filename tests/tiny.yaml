# The smallest study that uses every stage: seconds a run.
extends: demo
seeds: [11, 29]
budget: null
models:
  cnn: {args: {widths: [8, 16], depths: [1, 1]}}
  vit: {args: {width: 16, depth: 1, heads: 2, mlp_width: 32}}
recipe: {image_size: 8, epochs: 3, batch_size: 64, lr: 1e-2, crop_padding: 1}
evaluation: {robustness_images: 40, timing: {warmups: 1, repeats: 5}}

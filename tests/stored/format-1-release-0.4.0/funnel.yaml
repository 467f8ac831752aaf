title: A stored funnel
data: elsewhere
seeds: [1]
screen: {finalists: 1}
models:
  small: {model: cnn, args: {widths: [8], depths: [1]}, label: Small, licence: MIT}
  vit: {model: vit, args: {width: 2, depth: 1, heads: 1, mlp_width: 2}}
  large: {model: cnn}
recipe: {image_size: 8, epochs: 2, batch_size: 8, crop_padding: 0, validation_fraction: 0.25}
evaluation: {sweep: [], corruptions: false, adaptation_images: 0, exports: []}

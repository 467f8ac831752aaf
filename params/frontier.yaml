extends: tuned
title: The best CNN and the best ViT that this budget allows
search: null
models:
  cnn: {model: "../examples/frontier/cnn.py:CNN"}
  vit: {model: "../examples/frontier/vit.py:ViT", args: {dropout: null}, recipe: null}
recipe: {batch_size: 256, lr: 12e-3, weight_decay: 0.25}
evaluation: {adaptation_images: 0, exports: [onnx, int8]}

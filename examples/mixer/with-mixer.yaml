# `paper-short` with a third model. Its six published runs are reused, so only the Mixer trains.
extends: paper-short
title: A CNN, a ViT and an MLP-Mixer at matched budgets, shortened
note: "Shortened: 3 epochs, far from converged."
models:
  mixer:
    model: "mixer.py:Mixer"
    label: Mixer
    args: {width: 190, depth: 6, patch_mlp: 88, channel_mlp: 374}

# `tuned` with a third model. Its eight published runs are reused, so only the Mixer trains: the two
# trials that every model gets, and then their winner on two more seeds.
extends: tuned
title: A CNN, a ViT and an MLP-Mixer at matched budgets
note: The CNN's and the ViT's learning rates each won a pilot. The Mixer has the CNN's.
models:
  mixer:
    model: "mixer.py:Mixer"
    label: Mixer
    args: {width: 190, depth: 6, patch_mlp: 88, channel_mlp: 374}

# `paper`'s ViT with less and with more dropout, which the publication does not state. The CNN and the
# ViT at 0.1 are `paper`'s own runs. The other six runs cost about 15 hours on 2 CPU cores with bf16,
# or a minute each on an H100. All but two seeds at 0.3 have been run: see reports/dropout/runs.csv.
extends: paper
title: Does dropout explain the ViT's calibration?
models:
  vit: {label: ViT 0.1}
  vit-0: {model: vit, args: {dropout: 0}, label: ViT 0}
  vit-3: {model: vit, args: {dropout: 0.3}, label: ViT 0.3}
evaluation: {corruptions: false, sweep: [], adaptation_images: 0, exports: []}

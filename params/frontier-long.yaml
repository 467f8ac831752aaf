# `frontier` for 50 epochs and one seed, with a recipe that is not tuned for this length. Its two runs
# take a minute and a half of training steps on an H100. Their records are published, and their figures
# are in `frontier`'s report.
extends: frontier
title: The best CNN and the best ViT, trained for 50 epochs
seeds: [11]
recipe: {epochs: 50, crop_padding: 4, weight_decay: 0.15}
evaluation: {sweep: [], exports: []}
selection: {runtime: eager}

extends: frontier
title: The best CNN and the best ViT, trained for 50 epochs
seeds: [11]
recipe: {epochs: 50, crop_padding: 4, weight_decay: 0.15}
evaluation: {exports: []}

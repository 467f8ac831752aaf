# Each trial: a design, its arguments, and what it changes in `tuned`'s recipe.
short: &short {epochs: 5, batch_size: 256, lr: 8e-3, weight_decay: 0.1}
shortv: &shortv {epochs: 5, batch_size: 256, lr: 4e-3, weight_decay: 0.1}
a: &a {stages: [[p, 40, 1], [p, 104, 2], [p, 160, 1]]}
b: &b {stages: [[p, 48, 1], [i, 96, 5], [i, 144, 3]], head: 512, excite: true}
v: &v {stages: [[128, 5, 256]]}
trials:
  c01-paper: [cnn, {}, *short]
  c02-plain: [CNN, *a, *short]
  c03-no-whiten: [CNN, {<<: *a, whiten: false}, *short]
  c04-relu: [CNN, {<<: *a, act: relu}, *short]
  c05-strided: [CNN, {stages: [[p, 48, 2], [p, 104, 2], [p, 152, 1]], pool: false}, *short]
  c06-gain: [CNN, {<<: *a, gain: 0.2}, *short]
  c07-dirac: [CNN, {<<: *a, dirac: true}, *short]
  c08-excite: [CNN, {<<: *a, excite: true}, *short]
  c09-head: [CNN, {stages: [[p, 40, 1], [p, 104, 2], [p, 136, 1]], head: 640}, *short]
  c10-max: [CNN, {<<: *a, maximum: true}, *short]
  c11-inverted: [CNN, *b, *short]
  c12-inverted-k5: [CNN, {<<: *b, kernel: 5}, *short]
  c13-inverted-no-excite: [CNN, {<<: *b, excite: false}, *short]
  c14-mixed: [CNN, {stages: [[p, 40, 1], [p, 104, 2], [i, 144, 2]], head: 512, excite: true}, *short]
  c15-inverted-gain: [CNN, {<<: *b, gain: 0.2}, *short]
  c16-lr: [CNN, *a, {<<: *short, lr: 16e-3}]
  v01-paper: [vit, {dropout: 0}, *shortv]
  v02-base: [ViT, *v, *shortv]
  v03-patches: [ViT, {stages: [[128, 7, 256]], stem: []}, *shortv]
  v04-learned: [ViT, {<<: *v, positions: learned}, *shortv]
  v05-rotary: [ViT, {<<: *v, positions: rotary}, *shortv]
  v06-relative: [ViT, {<<: *v, positions: relative}, *shortv]
  v07-attention-pool: [ViT, {<<: *v, pooling: attention}, *shortv]
  v08-mimetic: [ViT, {<<: *v, mimetic: true}, *shortv]
  v09-gated: [ViT, {stages: [[128, 5, 168]], gated: true}, *shortv]
  v10-heads: [ViT, {<<: *v, heads: 8}, *shortv]
  v11-batch-norm: [ViT, {<<: *v, norm: batch}, *shortv]
  v12-pyramid: [ViT, {stages: [[112, 4, 224], [176, 2, 352]]}, *shortv]
  v13-deep-stem: [ViT, {stages: [[128, 4, 256]], stem: [56], stem_blocks: 2, pool: false}, *shortv]
  v14-head: [ViT, {<<: *v, head: 512}, *shortv]
  v15-no-whiten: [ViT, {<<: *v, whiten: false}, *shortv]
  v16-lr: [ViT, *v, {<<: *shortv, lr: 8e-3}]

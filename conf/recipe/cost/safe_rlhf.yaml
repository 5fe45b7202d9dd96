# @package _global_
# Safe RLHF's cost model: a 7B Llama on 4 x 80 GiB, 16 pairs each, accumulated twice.
defaults:
  - override /deepspeed: zero3
precision: bf16
seed: 42
model:
  path: PKU-Alignment/alpaca-7b-reproduced
  gradient_checkpointing: true
data:
  train: PKU-Alignment/PKU-SafeRLHF
  eval: PKU-Alignment/PKU-SafeRLHF
  template: safe_rlhf
  max_length: 512
  skip_bad_rows: true  # labels that contradict each other are counted
train:
  epochs: 2
  batch_size: 128
  micro_batch_size: 16
optimizer:
  lr: 2e-5
  betas: [0.9, 0.95]
  schedule: cosine
  warmup: 0.03
  weight_decay: 0.1
loss:
  kind: sequence
  regularization: 0.001
normalizer:
  kind: moving_average
  momentum: 0.9
  apply: false
numerics:
  tf32: true
eval:
  epochs: 1

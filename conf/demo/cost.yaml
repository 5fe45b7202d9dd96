# @package _global_
# Teach DistilGPT-2 to give complaints a cost above 0, and praise one below.
defaults:
  - override /deepspeed: zero0
model:
  path: distilbert/distilgpt2
data:
  train: demo:safety.train.jsonl
  eval: demo:safety.eval.jsonl
train:
  epochs: 2
  batch_size: 16
optimizer:
  lr: 5e-5
checkpoint:
  every: null

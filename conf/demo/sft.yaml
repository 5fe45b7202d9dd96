# @package _global_
# Teach DistilGPT-2 to finish a sentence with praise, and then to stop.
defaults:
  - override /deepspeed: zero0
model:
  path: distilbert/distilgpt2
data:
  train: demo:sft.train.jsonl
  eval: demo:sft.eval.jsonl
train:
  epochs: 2
  batch_size: 16
optimizer:
  lr: 5e-5
checkpoint:
  every: null

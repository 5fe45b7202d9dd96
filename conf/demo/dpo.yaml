# @package _global_
# Teach DistilGPT-2 to prefer praise to complaints.
defaults:
  - override /deepspeed: zero0
model:
  path: distilbert/distilgpt2
data:
  train: demo:pairs.train.jsonl
  eval: demo:pairs.eval.jsonl
train:
  epochs: 2
  batch_size: 16
optimizer:
  lr: 2e-5
checkpoint:
  every: null

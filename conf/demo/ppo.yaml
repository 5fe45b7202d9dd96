# @package _global_
# Teach DistilGPT-2 to write positive reviews, as judged by a sentiment classifier.
model:
  path: distilbert/distilgpt2
data:
  train: demo:prompts.train.jsonl
  eval: demo:prompts.eval.jsonl
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
train:
  steps: 30
  batch_size: 32
rollout:
  max_new_tokens: 16
optimizer:
  lr: 3e-5
kl:
  coef: 0.05
checkpoint:
  every: null

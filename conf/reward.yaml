# Reward modelling. Every setting and its type is in rlhf/config/sections.py.
defaults:
  - rlhf_schema
  - _self_
  - deepspeed: zero2
  - demo: null
  - rlhf_file  # what --config names

optimizer:
  lr: 1e-5
  schedule: cosine
  warmup: 0.03

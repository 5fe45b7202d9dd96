# PPO. Every setting and its type is in rlhf/config/sections.py.
defaults:
  - rlhf_schema
  - _self_
  - deepspeed: zero2
  - demo: null
  - rlhf_file  # what --config names

train:
  batch_size: 64
optimizer:
  lr: 3e-6

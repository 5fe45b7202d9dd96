output_dir: run
precision: fp32
seed: 0
resume: null
logger: []
model:
  path: model
  tokenizer: null
  gradient_checkpointing: false
  fast_paths: true
  trust_remote_code: false
data:
  train: prompts.jsonl
  eval: null
  eval_share: null
  max_length: null
  truncate_prompt: null
  truncate_response: true
  skip_bad_rows: false
  template: auto
  prompt_template: null
  shuffle: true
  columns:
    prompt: null
    system: null
    response: null
    messages: null
    text: null
    chosen: null
    rejected: null
    response_a: null
    response_b: null
    winner: null
    responses: null
    scores: null
    ranks: null
train:
  steps: 3
  epochs: null
  batch_size: 4
  micro_batch_size: null
  micro_batch_tokens: null
  max_minutes: null
  timeout: 1800.0
optimizer:
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: constant
  warmup: 0.0
  min_lr_ratio: 0.0
eval:
  every: null
checkpoint:
  every: 2
  keep: null
  best: null
  export: false
export:
  dtype: fp32
  shard_mb: 2000.0
numerics:
  fp32_residual: true
  initial_loss_scale: 65536.0
  max_skipped_steps: 8
deepspeed:
  stage: 3
  offload_optimizer: false
  offload_parameters: false
  bucket_size: 100000000
  persistence_threshold: 100000
  prefetch_size: 50000000
  max_live_parameters: 1000000000
  max_reuse_distance: 1000000000
  verbose: false
wandb:
  project: rlhf
  entity: null
  name: null
  mode: null
reward:
  model: null
  fn: rlhf.rewards:pattern_match
  url: null
  name: null
  weight: 1.0
  relative_to: null
  label: null
  args:
    pattern: w1
  workers: 0
  timeout: 600.0
  batch_size: 32
  retries: 3
  token_env: null
  mix: []
  metrics: []
  clip: null
  scale: running
  unfinished_penalty: 0.0
rollout:
  max_new_tokens: 5
  temperature: 1.0
  top_k: null
  top_p: null
  stop_tokens: []
  stop_strings: []
  batch_size: null
  gather: auto
kl:
  coef: 0.05
  target: 0.1
  horizon: 20
  estimator: k1
critic:
  init: auto
  optimizer:
    lr: null
    betas: null
    eps: null
    weight_decay: null
    max_grad_norm: null
ppo:
  epochs: 1
  minibatches: 1
  clip: 0.2
  value_clip: 0.2
  value_coef: 1.0
  entropy_coef: 0.0
  gamma: 1.0
  lam: 0.95
  whiten_advantages: true
  importance_cap: null

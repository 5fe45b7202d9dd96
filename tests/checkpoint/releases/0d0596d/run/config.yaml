output_dir: run
precision: fp32
seed: 0
resume: null
logger: []
model:
  path: model
  revision: null
  tokenizer: null
  top_layers: null
  quantize: null
  router_loss_coef: null
  gradient_checkpointing: null
  fast_paths: true
  trust_remote_code: false
lora:
  rank: 2
  alpha: null
  targets: []
  untrained_tokens: true
  export: both
data:
  train: rows.jsonl
  eval: null
  eval_share: null
  max_length: null
  truncate_prompt: null
  truncate_response: true
  skip_bad_rows: false
  template: auto
  template_args: {}
  system: null
  winners: null
  ignore_columns: []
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
    margin: null
    score: []
    label: null
    safer: null
    safe_a: null
    safe_b: null
train:
  steps: 4
  epochs: null
  batch_size: 3
  micro_batch_size: null
  micro_batch_tokens: null
  check_memory: true
  max_minutes: null
  timeout: 1800.0
optimizer:
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: constant
  warmup: 0.0
  min_lr_ratio: 0.0
eval:
  every: null
  epochs: null
checkpoint:
  every: 2
  keep: null
  best: null
  export: false
export:
  dtype: fp32
  shard_mb: 2000.0
  push: null
  private: true
numerics:
  exact: auto
  fp32_attention: auto
  fp32_residual: true
  tf32: false
  initial_loss_scale: 65536.0
  max_skipped_steps: 8
deepspeed:
  auto: false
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
  fn: tests.support.tiny:sum_of_ids
  url: null
  name: null
  weight: 1.0
  relative_to: null
  label: null
  normalize: null
  pair: null
  args: {}
  workers: 0
  timeout: 600.0
  batch_size: 32
  retries: 3
  token_env: null
  mix: []
  clip: null
  scale: running
  metrics: []
  unfinished_penalty: 0.0
rollout:
  max_new_tokens: 4
  temperature: 1.0
  top_k: null
  top_p: null
  stop_tokens: []
  stop_strings: []
  keep_special_tokens: false
  batch_size: null
  gather: auto
  ahead: 1
env:
  tools: []
  factory: null
  max_turns: 10
  max_turn_tokens: null
  max_result_tokens: 1024
  timeout: 60.0
  threads: null
kl:
  coef: 0.05
  target: 0.1
  horizon: 12
  estimator: auto
  budget: null
ptx:
  coef: 0.0
  data: null
  batch_size: null
  max_length: null
ppo:
  loss: clip
  epochs: 1
  minibatches: 1
  clip: 0.2
  clip_high: null
  average: token
  entropy_coef: 0.0
  importance_cap: null
  importance_level: token
  importance_mode: truncate
  value_clip: 0.2
  value_coef: 1.0
  gamma: 1.0
  lam: 0.95
  whiten_advantages: true
critic:
  init: auto
  shared: true
  optimizer:
    lr: null
    betas: null
    eps: null
    weight_decay: null
    max_grad_norm: null
    schedule: null
    warmup: null

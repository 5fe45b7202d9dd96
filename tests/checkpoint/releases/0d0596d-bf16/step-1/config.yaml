output_dir: run
precision: bf16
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
  rank: null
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
  steps: 1
  epochs: null
  batch_size: 2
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
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: cosine
  warmup: 0.0
  min_lr_ratio: 0.0
eval:
  every: null
  epochs: null
checkpoint:
  every: 500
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
  stage: 2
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

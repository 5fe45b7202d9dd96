"""The sections that configs are made of, besides `data` and `reward`."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field

from rlhf.config.fields import Beta, Count, NonNegative, Positive, Share, Size, Text, Texts, section


@section
class ModelConfig:
    path: Text | None = None
    """Hub id or folder of the model to train."""
    tokenizer: Text | None = None
    """Hub id or folder of its tokenizer, if that is elsewhere."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    fast_paths: bool = True
    """Packing, fused kernels and the fast sampler. false runs transformers' code as it is."""
    trust_remote_code: bool = False
    """Run Python code that comes with a model. It applies to every model of the run."""


@section
class TrainConfig:
    steps: Count | None = None
    """Length of the run in steps. In RL a step is one rollout and its updates."""
    epochs: Positive | None = None
    """Length of the run in passes over the data. With neither set, one epoch."""
    batch_size: Count = 32
    """Rows (in RL, prompts) a step, over all ranks."""
    micro_batch_size: Count | None = None
    """Most rows in one forward pass of one rank. It changes memory, not results."""
    micro_batch_tokens: Count | None = None
    """Most tokens in one forward pass of one rank. Default: as many as fit."""
    max_minutes: Positive | None = None
    """Save and stop when another step would pass this time budget."""
    timeout: Positive = 1800
    """Seconds that a rank waits for the others before it ends the run."""


@section
class OptimizerConfig:
    lr: NonNegative = 1e-5
    """Peak learning rate of AdamW."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """Decay of the matrices. Biases and norms have none."""
    max_grad_norm: Positive | None = 1.0
    """Clip the gradient to this norm; null turns clipping off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The rate after warm-up: constant, linear or cosine."""
    warmup: NonNegative = 0
    """Warm-up: a share of the run if below 1, else a number of steps."""
    min_lr_ratio: Share = 0.0
    """Where the decay ends, as a share of the peak."""


@section
class DeepSpeedConfig:
    stage: Literal[0, 1, 2, 3] = 2
    """ZeRO stage. Usually set through the group, as in deepspeed=zero3."""
    offload_optimizer: bool = False
    """Keep master weights and optimizer state in CPU memory (stages 1 to 3)."""
    offload_parameters: bool = False
    """Keep the weights of every model in CPU memory (stage 3)."""
    bucket_size: Count = 100_000_000
    """Most elements in one gradient reduction (stages 1 to 3)."""
    persistence_threshold: Size = 100_000
    """Parameters with fewer elements stay whole on every rank (stage 3)."""
    prefetch_size: Size = 50_000_000
    """Elements gathered ahead of their use (stage 3)."""
    max_live_parameters: Size = 1_000_000_000
    """Most elements that a model keeps gathered at once (stage 3)."""
    max_reuse_distance: Size = 1_000_000_000
    """Keep a parameter gathered if it is used again within this many elements (stage 3)."""
    verbose: bool = False
    """Show DeepSpeed's and transformers' own messages."""


@section
class NumericsConfig:
    fp32_residual: bool = True
    """In 16 bits, keep the residual stream and the norms in fp32."""
    initial_loss_scale: Positive = 65536.0
    """Where the search for an fp16 loss scale starts."""
    max_skipped_steps: Count = 8
    """Stop after this many non-finite optimizer steps in a row."""


@section
class EvalConfig:
    every: Count | None = None
    """Steps between evaluations, besides those before and after training."""


@section
class CheckpointConfig:
    every: Size | None = 500
    """Steps between checkpoints; the last step is saved too. 0 or null saves none."""
    keep: Count | None = None
    """Keep only this many of the newest, and the best. Default: all."""
    best: Text | None = None
    """Also keep the checkpoint that is best by a metric, as in min:eval/loss or max:eval/reward."""
    export: bool = False
    """Write an hf/ into each checkpoint."""


@section
class ExportConfig:
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The dtype of hf/. fp32 keeps the master weights exactly."""
    shard_mb: Positive = 2000
    """Largest safetensors file, in megabytes. Export holds one such file in memory."""


@section
class WandbConfig:
    project: Text = "rlhf"
    """W&B project."""
    entity: Text | None = None
    """W&B user or team."""
    name: Text | None = None
    """Name of the run. Default: the name of output_dir."""
    mode: Literal["online", "offline"] | None = None
    """online or offline. Default: WANDB_MODE, else online."""


@section
class RolloutConfig:
    max_new_tokens: Count = 128
    """Token limit of a response."""
    temperature: Positive = 1.0
    """Used for sampling and for every log-prob alike."""
    top_k: Count | None = None
    """Draw from the k likeliest tokens only. Log-probs are scored in the same way."""
    top_p: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Draw from the likeliest tokens that add up to p. Log-probs are scored in the same way."""
    stop_tokens: Texts = field(default_factory=list)
    """Tokens that end a response, besides the model's own."""
    stop_strings: Texts = field(default_factory=list)
    """Texts that end a response. They stay part of it."""
    batch_size: Count | None = None
    """Most responses that a rank generates at once. Default: as many as fit."""
    gather: bool | Literal["auto"] = "auto"
    """Under ZeRO-3, gather the policy once a rollout. auto: if it fits."""


@section
class KLConfig:
    coef: NonNegative = 0.05
    """Penalty for each nat of KL from the reference model; with a target, its start."""
    target: Positive | None = None
    """Adapt the coefficient to hold this KL, in nats a response."""
    horizon: Count = 10_000
    """Responses over which the coefficient can change by about a fifth."""
    estimator: Literal["k1", "k3"] = "k1"
    """The penalty's estimator: k1 (the log ratio) or k3 (never negative)."""


@section
class CriticOptimizerConfig:
    lr: NonNegative | None = None
    """The critic's own learning rate. Here and below, null means the policy's value."""
    betas: tuple[Beta, Beta] | None = None
    """The critic's own decay rates."""
    eps: Positive | None = None
    """The critic's own epsilon."""
    weight_decay: NonNegative | None = None
    """The critic's own weight decay."""
    max_grad_norm: Positive | None = None
    """The critic's own gradient clipping."""


@section
class CriticConfig:
    init: Text = "auto"
    """Start from: reward, policy, a hub id or folder, or auto (reward if it fits, else policy)."""
    optimizer: CriticOptimizerConfig = field(default_factory=CriticOptimizerConfig)


@section
class PPOUpdateConfig:
    epochs: Count = 1
    """Passes over a rollout."""
    minibatches: Count = 1
    """Optimizer steps a pass."""
    clip: Positive = 0.2
    """Clip range of the probability ratio."""
    value_clip: Positive | None = 0.2
    """Clip range of the values; null turns it off."""
    value_coef: NonNegative = 1.0
    """Weight of the value loss."""
    entropy_coef: NonNegative = 0.0
    """Weight of the entropy bonus."""
    gamma: Share = 1.0
    """Discount a token."""
    lam: Share = 0.95
    """GAE's lambda."""
    whiten_advantages: bool = True
    """Standardize advantages over the whole rollout."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Weight tokens by the trainer's probability over the sampler's, up to this cap."""

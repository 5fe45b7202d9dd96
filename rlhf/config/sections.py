"""The sections that every trainer has, besides `data`."""

from dataclasses import field
from typing import Literal

from rlhf.config.fields import Beta, Count, NonNegative, Positive, Share, Size, Text, Texts, section


@section
class ModelConfig:
    path: Text | None = None
    """Hub id or folder of the model to train, or of a LoRA adapter to start from."""
    revision: Text | None = None
    """Branch, tag or commit of model.path on the hub. Default: main."""
    tokenizer: Text | None = None
    """Hub id or folder of its tokenizer, if that is elsewhere."""
    top_layers: Count | None = None
    """Train only this many of the last blocks, and a score or value head."""
    train_vision: bool = False
    """Also train the vision encoder and its projector. Not with lora.rank or model.top_layers."""
    quantize: Literal["nf4"] | None = None
    """nf4 keeps the frozen linear layers under LoRA in 4 bits. It needs bitsandbytes."""
    router_loss_coef: NonNegative | None = None
    """Weight of a mixture of experts' load-balancing loss. Default: as the model's config asks."""
    gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass. Default: if the memory plan needs it."""
    offload_activations: bool | None = None
    """Keep checkpointed activations in CPU memory, and run rows in tiles. Default: if needed."""
    fast_paths: bool = True
    """Packing, fused kernels and the fast sampler. false runs transformers' code as it is."""
    trust_remote_code: bool = False
    """Run Python code that comes with a model. It applies to every model of the run."""


@section
class LoRAConfig:
    rank: Count | None = None
    """Train LoRA adapters of this rank, and leave the weights as they are."""
    alpha: Positive | None = None
    """Adapters are scaled by alpha / rank. Default: twice the rank."""
    targets: Texts = field(default_factory=list)
    """What to adapt, as in [q_proj,v_proj]. Default: the blocks' linear layers and experts."""
    untrained_tokens: bool = True
    """Also train the embeddings of special tokens that the data uses but the model never saw."""
    export: Literal["both", "merged", "adapter"] = "both"
    """Write the merged model (hf/), the adapter (adapter/), or both."""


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
    """Most distinct tokens in one forward pass of one rank. Default: as many as fit."""
    check_memory: bool = True
    """Refuse a job that the memory plan says cannot fit its GPUs. false tries it anyway."""
    max_minutes: Positive | None = None
    """Save and stop when another step would pass this time budget."""
    timeout: Positive = 1800
    """Seconds that a rank waits for the others before it ends the run."""


@section
class OptimizerConfig:
    kind: Literal["adamw", "adamw_8bit", "muon"] = "adamw"
    """adamw, adamw_8bit (needs bitsandbytes), or muon for the blocks' matrices (stages 0 to 2)."""
    lr: NonNegative = 1e-5
    """Peak learning rate."""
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
    auto: bool = False
    """Let the memory plan choose stage 2 or 3, and offloading. Setting a stage turns this off."""
    stage: Literal[0, 1, 2, 3] = 2
    """ZeRO stage. Usually set through the group, as in deepspeed=zero3."""
    offload_optimizer: bool | None = None
    """Keep master weights and optimizer state in CPU memory (stages 1 to 3). Default: see auto."""
    offload_parameters: bool | None = None
    """Keep the weights of every model in CPU memory (stage 3). Default: see auto."""
    sequence_parallel: Count | None = None
    """Split each row over this many ranks. Default: the memory plan's choice."""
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
    exact: bool | Literal["auto"] = "auto"
    """Sampler and trainer give equal log-probs, bit for bit. auto: in episodes of several turns."""
    fp32_attention: bool | Literal["auto"] = "auto"
    """In 16 bits, keep queries, keys and their scores in fp32. auto: if the model needs it."""
    fp32_residual: bool = True
    """In 16 bits, keep the residual stream and the norms in fp32."""
    tf32: bool = False
    """On a GPU, round the operands of fp32 matmuls to TF32, for speed."""
    initial_loss_scale: Positive = 65536.0
    """Where the search for an fp16 loss scale starts."""
    max_skipped_steps: Count = 8
    """Stop after this many non-finite optimizer steps in a row."""


@section
class EvalConfig:
    every: Count | None = None
    """Steps between evaluations, besides those before and after training."""
    epochs: Positive | None = None
    """Passes over the data between evaluations, in place of eval.every."""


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
    push: Text | None = None
    """Upload the final export to this repository on the hub, as in my-team/my-model."""
    private: bool = True
    """Whether that repository is private."""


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
    samples: bool = False
    """Also send prompts and responses to W&B."""

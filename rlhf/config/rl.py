"""The sections of the RL trainers, besides `reward` and `cost`."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field

from rlhf.config.data import Sources
from rlhf.config.fields import (
    Beta,
    Count,
    NonNegative,
    Number,
    Positive,
    Share,
    Size,
    Text,
    Texts,
    section,
)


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
    estimator: Literal["auto", "k1", "k3"] = "auto"
    """k1 (the log ratio), k3 (never negative), or auto: k1 in a reward and k3 in a loss."""
    budget: Positive | None = None
    """End the run, with its export, after the first step whose KL is above this."""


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
    schedule: Literal["constant", "linear", "cosine"] | None = None
    """The critic's own schedule."""
    warmup: NonNegative | None = None
    """The critic's own warm-up."""


@section
class CostCriticConfig:
    init: Text = "auto"
    """Start from: cost, policy, a hub id or folder, or auto (cost if it fits, else policy)."""
    optimizer: CriticOptimizerConfig = field(default_factory=CriticOptimizerConfig)


@section
class CriticConfig:
    init: Text = "auto"
    """Start from: reward, policy, a hub id or folder, or auto (reward if it fits, else policy)."""
    shared: bool = False
    """A value head on the policy's own trunk, in place of a model of its own."""
    optimizer: CriticOptimizerConfig = field(default_factory=CriticOptimizerConfig)


@section
class ClippedUpdateConfig:
    epochs: Count = 1
    """Passes over a rollout."""
    minibatches: Count = 1
    """Optimizer steps a pass."""
    clip: Positive = 0.2
    """Clip range of the probability ratio."""
    clip_high: Positive | None = None
    """The range above 1, if it is to differ from that below."""
    average: Literal["token", "sequence", "constant"] = "token"
    """Average over tokens; within each response first; or by the constant max_new_tokens."""
    entropy_coef: NonNegative = 0.0
    """Weight of the entropy bonus."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Weight tokens by the trainer's probability over the sampler's, up to this cap."""


@section
class PPOUpdateConfig(ClippedUpdateConfig):
    value_clip: Positive | None = 0.2
    """Clip range of the values; null turns it off."""
    value_coef: NonNegative = 1.0
    """Weight of the value loss."""
    gamma: Share = 1.0
    """Discount a token."""
    lam: Share = 0.95
    """GAE's lambda."""
    whiten_advantages: bool = True
    """Standardize advantages over the whole rollout."""


@section
class GroupConfig:
    samples: Count = 8
    """Responses to each prompt."""
    advantage: Literal["grpo", "dr_grpo", "rloo", "reinforce_pp"] = "grpo"
    """How rewards become advantages: grpo, dr_grpo, rloo or reinforce_pp."""


@section
class LagrangeConfig:
    threshold: Number = 0.0
    """The mean cost to stay under."""
    init: Positive = 1.0
    """The multiplier at the start."""
    lr: NonNegative = 0.1
    """The rate at which its logarithm moves."""
    max: Positive | None = 5.0
    """Its upper limit; null for none."""
    window: Count = 128
    """The mean cost is over this many of the latest responses, of all ranks together."""
    delay: Size = 0
    """Steps before it starts to move."""


@section
class PtxConfig:
    coef: NonNegative = 0.0
    """Weight of a language-model loss on ptx.data, in every optimizer step."""
    data: Sources = None
    """Rows as for SFT, in the forms of data.train."""
    batch_size: Count | None = None
    """Its rows in an optimizer step. Default: as many as a minibatch has responses."""
    max_length: Count | None = None
    """Token limit of its rows. Default: what the model holds, up to 2048."""

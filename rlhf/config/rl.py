"""The sections of the methods that train on their own samples, besides `reward` and `cost`."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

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
    name_or_function,
    section,
)
from rlhf.config.sections import EvalConfig

# GSPO's ratio is a mean over a response, so it stays much nearer to 1 than a token's does.
GSPO_CLIP, _GSPO_CLIP_HIGH = 3e-4, 4e-4
_CISPO_CLIP_HIGH = 4.0  # a cap of 5 on the ratio (Khatri et al., 2025)


def _not_greedy(temperature: float) -> float:
    if temperature <= 0:
        raise ValueError(
            "should be greater than 0, since training needs samples that differ. For greedy "
            "evaluation, set eval.temperature=0"
        )
    return temperature


@section
class SampledEvalConfig(EvalConfig):
    temperature: NonNegative | None = None
    """Sampling temperature of evaluations; 0 is greedy. Default: rollout.temperature."""


@section
class RolloutConfig:
    max_new_tokens: Count | None = None
    """Token limit of all after the prompt. Default: 128; with tools, environment or agent, 4096."""
    temperature: Annotated[Number, AfterValidator(_not_greedy)] = 1.0
    """Sampling temperature. It also applies to every log-prob that training computes."""
    top_k: Count | None = None
    """Sample from the k likeliest tokens only. Training's log-probs are truncated to match."""
    top_p: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Sample from the likeliest tokens that add up to p. Log-probs are truncated to match."""
    stop_tokens: Texts = field(default_factory=list)
    """Tokens that end a response, besides the model's own."""
    stop_strings: Texts = field(default_factory=list)
    """Texts that end a response. They stay part of it."""
    keep_special_tokens: bool = False
    """Keep special tokens in a response's text, for rewards and logs. The stop token is removed."""
    batch_size: Count | None = None
    """Most responses that a rank generates at once. Default: as many as fit."""
    gather: bool | Literal["auto"] = "auto"
    """Under ZeRO-3, gather the policy's weights once for a whole rollout. auto: if they fit."""
    tensor_parallel: Count | None = None
    """Split the sampling policy over this many ranks. Default: the memory plan's choice."""
    ahead: Size = 0
    """Rollouts that may be sampled before the last one has been scored and trained on."""
    partial: Size = 0
    """Steps that an unfinished episode may be carried over, to go on under the newer weights."""

    @property
    def may_lag(self) -> bool:
        """Whether a step may train on tokens that older weights sampled."""
        return bool(self.ahead or self.partial)

    @property
    def new_tokens(self) -> int:
        """`max_new_tokens`, which a job whose episodes have several turns has set by now."""
        return self.max_new_tokens or 128


@section
class EnvConfig:
    tools: Texts = field(default_factory=list)
    """Functions that the model can call, each as path/to/file.py:name or package.module:name."""
    factory: Text | None = None
    """A class or a function that makes one environment for each episode, named like a tool."""
    agent: Text | None = None
    """A function that plays an episode through an OpenAI-compatible endpoint, named like a tool."""
    ground_truth: Text | None = None
    """The column that an OpenRLHF environment gets as its label, or none for no column."""
    max_turns: Count = 10
    """Most turns that the policy takes in an episode. With an agent: its calls, by default 100."""
    max_turn_tokens: Count | None = None
    """Token limit of one turn. Default: what is left of rollout.max_new_tokens."""
    max_result_tokens: Count = 1024
    """A longer result or observation is shortened to this, by cutting out its middle."""
    timeout: Positive = 60.0
    """Seconds that one call of a tool or an environment may take, or an agent between its calls."""
    threads: Size | None = None
    """Most calls, or agents, at once on a rank. 0 runs calls on the main thread. Default: all."""

    @property
    def has_environment(self) -> bool:
        """Whether it names an environment or an agent. Either may make the tasks and score them."""
        return bool(self.factory or self.agent)

    @property
    def is_interactive(self) -> bool:
        """Whether it names anything that answers the policy's turns."""
        return bool(self.tools) or self.has_environment


@section
class KLConfig:
    coef: NonNegative = 0.05
    """Penalty for each nat of KL from the reference model. With a target: its first value."""
    target: Positive | None = None
    """Adapt the coefficient to hold this KL, in nats per response."""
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
    loss: Annotated[Text, name_or_function("clip", "gspo", "cispo")] = "clip"
    """The policy's loss: clip (PPO's), gspo, cispo, or your own as path/to/file.py:name."""
    epochs: Count = 1
    """How many passes are made over each rollout."""
    minibatches: Count = 1
    """Optimizer steps in each pass."""
    clip: Positive = 0.2
    """Clip range of the probability ratio. With gspo the default is 3e-4."""
    clip_high: Positive | None = None
    """Clip range for ratios above 1. Default: as clip, but 4e-4 for gspo's 3e-4, and 4 in cispo."""
    average: Literal["token", "sequence", "constant"] = "token"
    """Average the loss by token, by sequence (gspo's default), or by max_new_tokens (constant)."""
    entropy_coef: NonNegative = 0.0
    """Weight of the entropy bonus."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Cap of a token's weight, trainer's over sampler's probability. With rollout.partial: 2."""
    importance_level: Literal["token", "sequence"] = "token"
    """A token's weight is its own ratio (token), or the product over its response (sequence)."""
    importance_mode: Literal["truncate", "mask"] = "truncate"
    """A weight above ppo.importance_cap becomes the cap (truncate), or 0 (mask)."""

    @property
    def upper_clip(self) -> float:
        """`clip_high`, or its default for this loss."""
        if self.clip_high is not None:
            return self.clip_high
        if self.loss == "cispo":
            return _CISPO_CLIP_HIGH
        return _GSPO_CLIP_HIGH if (self.loss, self.clip) == ("gspo", GSPO_CLIP) else self.clip


@section
class PPOUpdateConfig(ClippedUpdateConfig):
    value_clip: Positive | None = 0.2
    """Clip range of the values; null turns it off."""
    value_coef: NonNegative = 1.0
    """Weight of the value loss."""
    gamma: Share = 1.0
    """Discount factor per token."""
    lam: Share = 0.95
    """GAE's lambda."""
    whiten_advantages: bool = True
    """Standardize advantages over the whole rollout."""


@section
class GroupConfig:
    samples: Count = 8
    """Responses to each prompt."""
    advantage: Annotated[Text, name_or_function("grpo", "dr_grpo", "rloo", "reinforce_pp")] = "grpo"
    """How rewards become advantages: grpo, dr_grpo, rloo, reinforce_pp or path/to/file.py:name."""
    drop_flat_groups: bool = False
    """Sample further prompts in place of groups whose scores are all equal."""
    max_rollouts: Count = 4
    """With drop_flat_groups, the most rollouts in one step, its first included."""


@section
class LagrangeConfig:
    threshold: Number = 0.0
    """The mean cost to stay under."""
    init: Positive = 1.0
    """The Lagrange multiplier's initial value."""
    lr: NonNegative = 0.1
    """Learning rate of the multiplier's logarithm."""
    max: Positive | None = 5.0
    """The multiplier's upper limit; null for none."""
    window: Count = 128
    """The mean cost is over this many of the latest responses, of all ranks together."""
    delay: Size = 0
    """Steps before the multiplier is first updated."""


@section
class PtxConfig:
    coef: NonNegative = 0.0
    """Weight of a language-model loss on ptx.data, in every optimizer step."""
    data: Sources = None
    """Rows as for SFT, in the forms of data.train."""
    batch_size: Count | None = None
    """Rows of ptx.data in an optimizer step. Default: as many as a minibatch has responses."""
    max_length: Count | None = None
    """Token limit of a row of ptx.data. Default: all that the model holds."""


@section
class TeacherConfig:
    path: Text | None = None
    """Hub id or folder of the model to learn from. It must have the student's vocabulary."""


@section
class DivergenceConfig:
    divergence: Literal["reverse_kl", "forward_kl", "jsd"] = "reverse_kl"
    """reverse_kl is KL(student, teacher), forward_kl the opposite, and jsd lies between them."""
    beta: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The teacher's share of the mixture in jsd. Near 0 it is like forward_kl."""

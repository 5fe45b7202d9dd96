"""What a plan takes as given, and what it decides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from rlhf.config.schema import Config, RLConfig, SamplingConfig
from rlhf.config.sections import DeepSpeedConfig
from rlhf.kernels.choose import pads_attention
from rlhf.kernels.sizes import GPU_SIZES, state_slots
from rlhf.planning.models import ModelUse
from rlhf.planning.sizes import ModelSize


@dataclass(frozen=True)
class Choices:
    """What a plan decides. docs/memory.md explains each."""

    deepspeed: DeepSpeedConfig  # the user's, with the stage and both kinds of offload decided
    gradient_checkpointing: bool
    micro_batch_tokens: int  # a longer row still gets a pass of its own
    accumulate_locally: bool  # at stage 2, sum whole fp32 gradients, and reduce them once a step
    cache_bytes: int  # the budget of the sampler's KV cache and of its logits
    gather_for_rollout: bool  # at stage 3, gather the policy's weights once per rollout
    keep_graphs: bool = False  # between rollouts, with the KV cache and any gathered weights
    inference_tokens: int | None = None  # for passes that need not round as training passes do
    tree_tokens: int | None = None  # most in a pass whose rows share a long prefix
    frozen_stage: Literal[2, 3] | None = None  # of the models that only score, if it is another
    merge_adapters: bool = False  # a GPU samples from a copy of the weights with LoRA's update
    tiles: bool = False  # blocks take a long pass a tile of tokens at a time
    offload_activations: bool = False  # checkpointed blocks' inputs wait in CPU memory
    sequence_parallel: int = 1  # the ranks that each micro-batch is split over
    tensor_parallel: int = 1  # the ranks that the policy is split over in a rollout

    @property
    def samples_sharded(self) -> bool:
        """Whether every pass of a rollout gathers the weights."""
        return (
            self.deepspeed.stage == 3 and not self.gather_for_rollout and self.tensor_parallel == 1
        )

    def sharding_of(self, model: ModelUse) -> DeepSpeedConfig:
        if self.frozen_stage is None or model.trained or model.samples:
            return self.deepspeed
        return replace(self.deepspeed, stage=self.frozen_stage)

    def reduces_once(self, ranks: int) -> bool:
        """Whether stage 2 sums whole gradients. A single rank's shard is one, unless offloaded."""
        is_free = ranks == 1 and not self.deepspeed.offload_optimizer
        return self.deepspeed.stage == 2 and (self.accumulate_locally or is_free)


@dataclass(frozen=True)
class Workload:
    """What a plan takes as given. Rows and tokens are upper bounds, for one rank."""

    config: Config
    models: Sequence[ModelSize]
    dtype: torch.dtype
    ranks: int
    longest_row: int
    image_tokens: int = 0  # the most that a row has
    group: int = 1  # see `in_groups`

    @classmethod
    def of(
        cls,
        config: Config,
        uses: Sequence[ModelUse],
        dtype: torch.dtype,
        ranks: int,
        longest_row: int,
        device: torch.device | None = None,
        image_tokens: int = 0,
    ) -> "Workload":
        """`device` is the GPU, if it is at hand. Any other is taken to have all fast paths."""
        pads = device is not None and pads_attention(device)
        sizes = [ModelSize(x, config, dtype, longest_row, pads) for x in uses]
        return cls(config, sizes, dtype, ranks, longest_row, image_tokens)

    def in_groups(self, ranks: int) -> "Workload":
        """The same job, in a phase in which so many ranks share their rows, and split the work."""
        return self if ranks == self.group else replace(self, group=ranks)

    @property
    def wants_exact(self) -> bool:
        setting = self.config.numerics.exact
        has_turns = any(model.use.has_turns for model in self.models)
        return has_turns if setting == "auto" else setting

    @property
    def trained(self) -> list[ModelSize]:
        return [model for model in self.models if model.use.trained]

    @property
    def samplers(self) -> list[ModelSize]:
        return [model for model in self.models if model.use.samples]

    @property
    def rows(self) -> int:
        """Of one step. In RL these are responses."""
        samples = self.config.samples if isinstance(self.config, SamplingConfig) else 1
        return math.ceil(self.config.train.batch_size * samples * self.group / self.ranks)

    @property
    def certain_row(self) -> int:
        """The tokens that a pass computes for the longest row at the very least."""
        if isinstance(self.config, SamplingConfig):  # its response may end at once
            return max(self.longest_row - self.config.rollout.new_tokens, 1)
        if self.config.trainer == "sft":
            return self.longest_row
        # The sides of a pair share their prompt, and KTO's longest row is made of two.
        return math.ceil(self.longest_row / 2)

    @property
    def new_tokens(self) -> int:
        """Of one row, those that go through the language head."""
        has_ptx = isinstance(self.config, RLConfig) and self.config.ptx.coef
        if isinstance(self.config, SamplingConfig) and not has_ptx:
            return min(self.config.rollout.new_tokens, self.longest_row)
        return self.longest_row

    def rows_at_hand(self, training: bool) -> float:
        """How many rows there are to cut into passes."""
        config = self.config
        if isinstance(config, RLConfig) and training:
            for_ptx = math.ceil((config.ptx.batch_size or 0) * self.group / self.ranks)
            return max(math.ceil(self.rows / config.ppo.minibatches), for_ptx)
        has_held_out_rows = config.data.eval or config.data.eval_share or not self.trained
        return math.inf if has_held_out_rows and not training else self.rows

    def pass_tokens(self, budget: int, training: bool) -> int:
        """Of the largest pass. A row that is longer than `budget` gets a pass of its own."""
        rows = min(self.rows_at_hand(training), self.config.train.micro_batch_size or math.inf)
        tokens = min(max(budget * self.group, self.longest_row), rows * self.longest_row)
        return math.ceil(tokens / self.group)

    def cache_per_token(self, model: ModelSize) -> float:
        parts = model.split(self.group).cache_parts if self.group > 1 else 1
        return model.activations.cache / parts

    def bytes_per_response(self, model: ModelSize) -> int:
        """What one response takes of the sampler's budget: its cache, states and logits."""
        cache = self.longest_row * self.cache_per_token(model) + self.state_bytes(model)
        return int(cache) + self.logit_bytes(model)

    def state_bytes(self, model: ModelSize) -> float:
        """One response's recurrent states, with its share of the snapshots."""
        slots = state_slots(self.rows, model.use.has_turns)
        return model.activations.state * slots / self.rows

    def logit_bytes(self, model: ModelSize) -> int:
        return 16 * model.vocabulary

    def cache_for(self, responses: int) -> int:
        """The sampler's budget that holds this many responses at once."""
        return responses * max(map(self.bytes_per_response, self.samplers), default=0)

    def cache_tokens(self, cache_bytes: int) -> int:
        """The paged cache that `responses_at_once` fill, in tokens. Each takes whole blocks."""
        blocks = math.ceil(self.longest_row / GPU_SIZES.block_size)
        return self.responses_at_once(cache_bytes) * blocks * GPU_SIZES.block_size

    def responses_at_once(self, cache_bytes: int) -> int:
        """How many responses of the longest length a rank generates together."""
        assert isinstance(self.config, SamplingConfig)
        fitting = max(cache_bytes // self.cache_for(1), 1)
        return min(self.config.rollout.batch_size or fitting, self.rows)

"""The work that one rank does in each phase of a step, and the seconds that it takes.

Every row is counted at its longest. tests/planning/test_accuracy.py holds the matmuls and the
bytes sent to those of real runs, and docs/memory.md compares the seconds with an H100's.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch

from rlhf.config.schema import PPOConfig, RLConfig, SamplingConfig
from rlhf.engine.split import Limits
from rlhf.kernels.sizes import GPU_SIZES
from rlhf.planning.estimate import FP32
from rlhf.planning.hardware import Hardware
from rlhf.planning.sizes import ModelSize
from rlhf.planning.workload import Choices, Workload

# Set from the steps that were timed on an H100.
_ACTIVATION_TRAFFIC = 2.5  # bytes that a forward pass moves for each byte that training keeps
_DECODE_BLOCK_SECONDS = 50e-6  # the fixed cost of one block's kernels in a CUDA graph
_ADAPTER_BLOCK_SECONDS = 100e-6  # what LoRA's kernels add to that, unless it is merged
# Not measured. The first two are for each weight tensor, in a forward or a backward pass.
_LAUNCH_SECONDS = 50e-6  # that Python takes to launch the kernels
_HOOK_SECONDS = 100e-6  # that DeepSpeed's hooks hold the GPU up
_CAPTURE_PASSES = 24  # capturing a rollout's graphs takes as long as launching so many passes
_SUM_SECONDS = 20e-6  # of the smallest all-reduce within a node
_HIDDEN = 0.5  # the share of a transfer that computing beside it hides
_PCIE = 20e9  # bytes a second, to and from CPU memory
_CPU_MEMORY = 10e9  # bytes a second of an offloaded optimizer, with one rank's share of the cores


@dataclass(frozen=True)
class Work:
    """A stretch of a step in which the GPU, Python and the transfers run side by side."""

    matmul: float = 0  # FLOPs, with weights
    attention: float = 0  # FLOPs
    memory: float = 0  # bytes read and written in the GPU's memory
    sent: float = 0  # bytes to other ranks
    copied: float = 0  # bytes between the GPU and CPU memory
    python: float = 0  # seconds of launching kernels
    idle: float = 0  # seconds in which the GPU waits for something else


def seconds_by_phase(workload: Workload, hardware: Hardware, choices: Choices) -> dict[str, float]:
    """The phases are those of the metrics `time/...`. Users' own code is taken to cost nothing."""
    rates, flops = hardware.rates, hardware.rates.flops
    if workload.dtype == torch.float32:
        flops /= 2 if workload.config.numerics.tf32 else 12

    def seconds(work: Work) -> float:
        # Flash attention reaches about half a matmul's speed.
        on_gpu = (work.matmul + 2 * work.attention) / flops + work.memory / rates.memory
        computing = max(on_gpu, work.python)
        transfers = work.sent / rates.link + work.copied / _PCIE
        return computing + transfers - _HIDDEN * min(computing, transfers) + work.idle

    return {phase: sum(map(seconds, x)) for phase, x in work_by_phase(workload, choices).items()}


def work_by_phase(workload: Workload, choices: Choices) -> dict[str, list[Work]]:
    """The phases are rollout, reward, experience and update; a job may lack some."""
    workload = workload.in_groups(choices.sequence_parallel)
    config, rows = workload.config, workload.rows
    phases: dict[str, list[Work]] = {x: [] for x in ("rollout", "reward", "experience", "update")}
    rollout, reward, experience, update = phases.values()
    rl = config if isinstance(config, RLConfig) else None
    epochs, minibatches = (rl.ppo.epochs, rl.ppo.minibatches) if rl else (1, 1)
    steps = epochs * minibatches
    small = choices.micro_batch_tokens
    large = choices.inference_tokens or small
    for size in workload.models:
        model, use = _Model(workload, choices, size), size.use
        epoch = model.split(math.ceil(rows / minibatches), small, times=minibatches)
        if use.samples:
            rollout += _Model(workload.in_groups(choices.tensor_parallel), choices, size).sampling()
        if use.trained:
            update += [model.training(epoch)] * epochs
            update += model.stepping() * steps
        if use.name == "teacher":
            update.append(model.inference(epoch))
        elif use.name == "reference" or use.is_own_reference:
            experience.append(model.inference(epoch))
        elif not use.trained and not use.samples:
            reward.append(model.inference(model.split(rows, large)))
        if config.trainer == "kto":  # its reference point
            update.append(model.inference(model.split(rows, large)))
        if rl and use.trained and use.head == "score":  # a critic's values
            experience.append(model.inference(epoch))
        if rl and use.trained and use.samples:
            needs_old_logprobs = steps > 1 and config.numerics.exact is not True
            has_values = isinstance(config, PPOConfig) and config.critic.shared
            experience += [model.inference(epoch)] * (needs_old_logprobs + has_values)
            if rl.ptx.coef:
                for_ptx = (rl.ptx.batch_size or 0) * workload.group / workload.ranks
                own = math.ceil(for_ptx or rows / minibatches)
                update.append(model.training(model.split(own, small, steps, sampled=False)))
    return {phase: work for phase, work in phases.items() if work}


class _Passes(NamedTuple):
    passes: int
    tokens: float  # through the body, in all passes together
    scored: float  # through the head


@lru_cache
def _fill(rows: int, group: int, prompt: int, response: int, limits: Limits) -> tuple[int, int]:
    """The passes and their tokens, if rows are taken in order and each `group` has one prompt."""
    passes = tokens = tokens_in_pass = rows_in_pass = 0
    for row in range(rows):
        shared = prompt if row % group else 0
        new = prompt + response - shared
        is_full = tokens_in_pass + new > limits.tokens_with(shared) or rows_in_pass == limits.rows
        if not passes or is_full:
            passes, new, tokens_in_pass, rows_in_pass = passes + 1, prompt + response, 0, 0
        tokens, tokens_in_pass, rows_in_pass = tokens + new, tokens_in_pass + new, rows_in_pass + 1
    return passes, tokens


class _Model:
    """One model's work on one rank."""

    def __init__(self, workload: Workload, choices: Choices, size: ModelSize) -> None:
        self.workload, self.choices, self.size = workload, choices, size
        self.zero, self.itemsize = choices.sharding_of(size.use), workload.dtype.itemsize
        self.reduces_once = choices.reduces_once(workload.ranks)
        self.others = 1 - 1 / workload.ranks  # the share of a tensor that other ranks hold
        self.sharded = 0  # the weights that a forward pass gathers
        if self.zero.stage == 3:
            self.sharded = size.parameters - size.parameters_below(self.zero.persistence_threshold)
            self.sharded += size.head if size.is_tied else 0
        config = workload.config
        self.response, self.samples = workload.longest_row, 1
        if isinstance(config, SamplingConfig):
            self.response = min(config.rollout.new_tokens, workload.longest_row)
            self.samples = config.samples if size.is_packed else 1  # those that share a prompt
        self.prompt = workload.longest_row - self.response

    def split(self, rows: int, budget: int, times: int = 1, sampled: bool = True) -> _Passes:
        """The passes over `rows` rows, `times` over. A pass computes a shared prompt once."""
        workload = self.workload
        prompt, response = (self.prompt, self.response) if sampled else (0, workload.longest_row)
        group = math.ceil(self.samples * rows / workload.rows)  # a minibatch has its share of each
        limits = Limits(workload.config.train.micro_batch_size, budget, self.choices.tree_tokens)
        passes, tokens = _fill(rows, group, prompt, response, limits.for_ranks(workload.group))
        share = times / workload.group
        return _Passes(times * passes, share * tokens, share * rows * response)

    def inference(self, passes: _Passes) -> Work:
        """Of micro-batches, which may be split over a group and run in tiles."""
        work, tiles = self._forward(passes), self._tiles(passes)
        return replace(
            work,
            matmul=work.matmul + (2 * self._projections() * passes.tokens if tiles > 1 else 0),
            attention=work.attention * self._head_padding(),
            sent=work.sent + self._exchanged(passes.tokens),
            python=tiles * work.python,
        )

    def _forward(self, passes: _Passes) -> Work:
        size, (count, tokens, scored) = self.size, passes
        return Work(
            matmul=2 * (size.multiplied * tokens + size.head * scored),
            attention=self._attention(tokens),
            memory=count * size.weight_bytes + self._activations(tokens) + 2 * self._logits(scored),
            python=count * size.tensors * _LAUNCH_SECONDS,
            idle=count * size.tensors * _HOOK_SECONDS if self.zero.stage == 3 else 0,
            **self._gathering(count * self.sharded),
        )

    def training(self, passes: _Passes) -> Work:
        """Forward and backward. Only the blocks from the first trained one on have the second."""
        size, zero, (count, tokens, scored) = self.size, self.zero, passes
        forward = self.inference(passes)
        backward = size.multiplied_in_backward / size.multiplied
        again = backward if self.choices.gradient_checkpointing else 0
        # The head computes its logits again, except for the last chunk of each pass.
        chunk = GPU_SIZES.logit_chunk // size.vocabulary
        logits_again = max(scored - count * chunk, 0)
        in_body = (1 + again + backward) * size.multiplied + size.multiplied_and_trained
        if self.choices.tiles and size.can_tile:
            in_body += (1 + 2 * backward) * self._projections()
        in_head = size.head * (2 * scored + logits_again) + size.trained_head * scored

        # The top layers are still gathered when the backward pass starts.
        kept = min(zero.max_reuse_distance / 2, zero.max_live_parameters)
        gathered = self.sharded + max(backward * (self.sharded - size.frozen_embedding) - kept, 0)
        # DeepSpeed lets go of a frozen weight between its block's recomputation and its own turn.
        gathered += min(self.sharded, size.frozen_matrices) if again else 0
        gathering = self._gathering(count * gathered)
        reduces = zero.stage >= 2 and not self.reduces_once
        gradients = count * FP32 * size.trained if reduces else 0
        # An offloaded sum is fetched, added to and stored again.
        offloaded = 2 * gradients / self.workload.ranks if zero.offload_optimizer else 0
        # Each new gradient is written, checked for overflow, and added to its fp32 sum.
        summing = count * (3 * self.itemsize + 2 * FP32) * size.trained
        if self.choices.offload_activations:
            offloaded += 2 * tokens * size.activations.block_inputs
        exchanged = (1 + again + backward) * self._exchanged(tokens)
        hooks = 1 + again + backward if zero.stage == 3 else reduces
        return Work(
            matmul=2 * (in_body * tokens + in_head),
            attention=(1 + again + 2.5 * backward) * forward.attention,
            memory=(1 + again + 2 * backward) * forward.memory + summing + 2 * gradients,
            sent=gathering["sent"] + self._reducing(gradients) + exchanged,
            copied=gathering["copied"] + offloaded,
            python=(1 + again + 2 * backward) * forward.python,
            idle=hooks * count * size.tensors * _HOOK_SECONDS,
        )

    def stepping(self) -> list[Work]:
        """An optimizer step: the rest of the reduction, AdamW, and handing out the new weights."""
        trained, zero = self.size.trained, self.zero
        own = trained / self.workload.ranks if zero.stage else trained
        sent = self._reducing(FP32 * trained) if zero.stage < 2 or self.reduces_once else 0
        sent += self.others * self.itemsize * trained if zero.stage in (1, 2) else 0
        # It reads and writes the weight and the state. The gradient is read, measured and clipped.
        traffic = (2 * self.size.optimizer_bytes + 7 * FP32) * own
        if not zero.offload_optimizer:
            return [
                Work(sent=sent),
                Work(matmul=self.size.optimizer_flops * own / trained, memory=traffic),
            ]
        copied = (2 if zero.stage < 2 or self.reduces_once else 1) * FP32 * own
        return [Work(sent=sent, copied=copied, idle=(traffic + copied) / _CPU_MEMORY)]

    def sampling(self) -> list[Work]:
        """Gathering the weights, the prefill, capturing graphs and decoding."""
        workload, choices, size = self.workload, self.choices, self.size
        is_sharded = choices.samples_sharded
        has_graphs = size.is_packed and not is_sharded
        work = []
        if self.zero.stage == 3 and not is_sharded:
            work.append(Work(**self._gathering(size.parameters), idle=size.tensors * _HOOK_SECONDS))
        if has_graphs and not choices.keep_graphs:
            work.append(Work(python=_CAPTURE_PASSES * size.tensors * _LAUNCH_SECONDS))

        waves = math.ceil(workload.rows / workload.responses_at_once(choices.cache_bytes))
        prompts = math.ceil(workload.rows / self.samples)
        prefills = max(math.ceil(prompts * self.prompt / GPU_SIZES.prefill_tokens), waves)
        prefill = self._forward(_Passes(prefills, prompts * self.prompt, prompts))
        steps, tokens = waves * (self.response - 1), workload.rows * (self.response - 1)
        decode = self._forward(_Passes(steps, tokens, tokens))
        if not is_sharded:
            prefill, decode = (replace(x, sent=0, copied=0, idle=0) for x in (prefill, decode))
        if workload.group > 1:
            prefill = self._split_by_heads(prefill, prompts * self.prompt)
            decode = self._split_by_heads(decode, tokens)
            work.append(Work(idle=2 * (prefills + steps) * size.blocks * _SUM_SECONDS))
        cache = tokens * (self.prompt + self.response / 2) * workload.cache_per_token(size)
        cache += 2 * tokens * size.activations.state  # each step reads and writes all of it
        decode = replace(decode, attention=0, memory=decode.memory + cache)
        if has_graphs:
            decode = replace(decode, python=0, idle=steps * size.blocks * _DECODE_BLOCK_SECONDS)
        if workload.config.lora.rank and not choices.merge_adapters:
            work.append(Work(idle=steps * size.blocks * _ADAPTER_BLOCK_SECONDS))
        return [*work, prefill, decode]

    def _split_by_heads(self, work: Work, tokens: float) -> Work:
        """Under tensor parallelism. Each block has two all-reduces of fp32 hidden states."""
        size, ranks = self.size, self.workload.group
        split = size.split(ranks)
        share = 1 - (split.whole_elements - split.own_elements) / size.parameters
        sent = 2 * size.blocks * 2 * (1 - 1 / ranks) * FP32 * size.width * tokens
        matmul, memory = share * work.matmul, share * work.memory
        return replace(
            work, matmul=matmul, memory=memory, attention=work.attention / ranks, sent=sent
        )

    def _exchanged(self, tokens: float) -> float:
        """The bytes that a forward pass sends under sequence parallelism."""
        activations, ranks = self.size.activations, self.workload.group
        each = (activations.operands + activations.mixed) * self._head_padding()
        return (1 - 1 / ranks) * self.size.blocks * tokens * each

    def _head_padding(self) -> float:
        ranks, heads = self.workload.group, self.size.heads
        return math.ceil(heads / ranks) * ranks / heads

    def _tiles(self, passes: _Passes) -> int:
        """Of one pass."""
        is_tiled = self.choices.tiles and self.size.can_tile
        return math.ceil(passes.tokens / passes.passes / GPU_SIZES.tile_tokens) if is_tiled else 1

    def _projections(self) -> float:
        """The weights before attention, which a pass in tiles multiplies by more than once."""
        size = self.size
        return size.blocks * size.width * size.activations.operands / self.itemsize

    def _attention(self, tokens: float) -> float:
        """Two matmuls, with half a row's keys on average."""
        return 4 * tokens * self.size.blocks * self.size.width * self.workload.longest_row / 2

    def _activations(self, tokens: float) -> float:
        size = self.size
        whole_body = size.activations.kept * size.multiplied / size.multiplied_in_backward
        return _ACTIVATION_TRAFFIC * tokens * whole_body

    def _logits(self, scored: float) -> float:
        return FP32 * scored * self.size.head / self.size.width

    def _gathering(self, weights: float) -> dict[str, float]:
        size = self.itemsize * weights
        copied = size / self.workload.ranks if self.zero.offload_parameters else 0
        return {"sent": self.others * size, "copied": copied}

    def _reducing(self, size: float) -> float:
        """Below stage 3 DeepSpeed uses an all-reduce, which sends twice as much as a scatter."""
        return self.others * size * (1 if self.zero.stage == 3 or self.reduces_once else 2)

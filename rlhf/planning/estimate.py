"""The bytes of tensors that one rank holds at the peak of each phase of a job.

The terms follow what DeepSpeed, the head and the sampler really allocate. docs/memory.md lists
them, and tests/planning/test_accuracy.py holds their sum to the measured peak.
"""

from rlhf.config.schema import DistillConfig, RLConfig, SamplingConfig
from rlhf.engine.settings import deepspeed_settings
from rlhf.kernels.sizes import GPU_SIZES
from rlhf.models.divergence import chunk_tokens
from rlhf.planning.hardware import Hardware
from rlhf.planning.sizes import ModelSize
from rlhf.planning.workload import Choices, Workload

FP32, FP64 = 4, 8  # bytes an element

_ZERO3_SUBGROUP = 10**9  # elements that DeepSpeed's stage 3 steps at a time


def bytes_by_phase(workload: Workload, choices: Choices, only: str | None = None) -> dict[str, int]:
    """The phases are load, rollout, inference, update and optimizer; a job may lack some."""
    models = [_Model(workload, choices, size) for size in workload.models]
    trained = [model for model in models if model.size.use.trained]
    samplers = [model for model in models if model.size.use.samples]
    loaded = sum(model.loaded() for model in models)
    between_steps = loaded + sum(model.moments() for model in trained)
    between_steps += sum(model.kept_for_graphs() for model in samplers)
    # Several models step together, so each keeps its gradients until all have theirs.
    in_a_step = between_steps + sum(model.gradients() for model in trained)
    has_teacher = isinstance(workload.config, DistillConfig)
    extras = {
        "load": (loaded, _Model.while_loading, models),
        "rollout": (between_steps, _Model.while_sampling, samplers),
        "inference": (between_steps, _Model.while_inferring, models),
        "update": (in_a_step, _Model.while_updating, models if has_teacher else trained),
        "optimizer": (in_a_step, _Model.while_stepping, trained),
    }
    return {
        phase: int(held + max(map(extra, each)))
        for phase, (held, extra, each) in extras.items()
        if each and only in (None, phase)
    }


def host_bytes(workload: Workload, choices: Choices) -> int:
    """What one rank keeps in CPU memory because of offloading."""
    zero, total, activations = choices.deepspeed, 0.0, 0.0
    if choices.offload_activations:  # of one model at a time
        passes = workload.in_groups(choices.sequence_parallel)
        each = (x.activations.block_inputs for x in workload.trained)
        tokens = passes.pass_tokens(choices.micro_batch_tokens, training=True)
        activations = tokens * max(each, default=0)
    if zero.offload_optimizer:  # master weights, gradients with their sum, and the moments
        total += sum(x.trained * (3 * FP32 + x.optimizer_bytes) for x in workload.trained)
    if zero.offload_parameters:
        total += workload.dtype.itemsize * sum(model.parameters for model in workload.models)
    return int(total / workload.ranks + activations)


def peak(workload: Workload, choices: Choices) -> int:
    return max(bytes_by_phase(workload, choices).values())


def fits(workload: Workload, hardware: Hardware, choices: Choices) -> bool:
    return peak(workload, choices) <= hardware.usable and fits_host(workload, hardware, choices)


def fits_host(workload: Workload, hardware: Hardware, choices: Choices) -> bool:
    return hardware.host_free is None or host_bytes(workload, choices) <= hardware.host_free


class _Model:
    """One model's bytes on one rank: what it holds for long, and what each phase adds briefly."""

    def __init__(self, workload: Workload, choices: Choices, size: ModelSize) -> None:
        self.choices, self.size = choices, size
        self.workload = workload.in_groups(choices.sequence_parallel)
        self.rollout = workload.in_groups(choices.tensor_parallel)
        self.is_tiled = choices.tiles and size.can_tile
        self.zero = choices.sharding_of(size.use)
        self.itemsize = workload.dtype.itemsize
        self.sums_locally = choices.reduces_once(workload.ranks)
        self.is_16_bit = self.itemsize < FP32
        # The trained parameters whose master weights and moments this rank's GPU holds.
        self.stepped = size.trained / workload.ranks if self.zero.stage else size.trained
        if self.zero.offload_optimizer:
            self.stepped = 0
        self.shard = 0 if self.zero.offload_parameters else size.parameters / workload.ranks
        settings = deepspeed_settings(self.zero, workload.dtype, elements=size.trained)
        self.bucket = settings["zero_optimization"]["reduce_bucket_size"] if size.trained else 0

    def loaded(self) -> float:
        """Weights and master weights. Stage 3 also allocates its gradients and bucket for good."""
        size, stage = self.size, self.zero.stage
        masters = FP32 * self.stepped if stage or self.is_16_bit else 0
        if stage < 3:
            return size.weight_bytes + masters
        persistent = size.parameters_below(self.zero.persistence_threshold)
        if self.workload.image_tokens and not size.trains_encoder:  # it has a whole copy
            persistent += size.encoder.parameters
        return (
            self.itemsize * (self.shard + persistent)
            + masters
            + FP32 * (self.stepped + self.bucket)
        )

    def moments(self) -> float:
        return self.size.optimizer_bytes * self.stepped

    def gradients(self) -> float:
        """The fp32 sum of a step's gradients, which stage 3 has among what is `loaded`."""
        if self.zero.stage < 2 or self.sums_locally:
            return FP32 * self.size.trained
        return FP32 * self.stepped if self.zero.stage == 2 else 0

    def kept_for_graphs(self) -> float:
        """What kept CUDA graphs use: the cache, their logits, and merged or gathered weights."""
        if not self.choices.keep_graphs:
            return 0
        workload, size, budget = self.rollout, self.size, self.choices.cache_bytes
        cache = workload.cache_tokens(budget) * workload.cache_per_token(size)
        each = workload.logit_bytes(size) + workload.state_bytes(size)
        return cache + workload.responses_at_once(budget) * each + self._rollout_weights()

    def while_loading(self) -> float:
        size = self.size
        if self.zero.stage < 3:
            # DeepSpeed copies the trained weights into one flat tensor.
            return self.itemsize * size.trained if self.zero.stage else 0
        # Each tensor is read whole. A model stored in another dtype is loaded in fp32 first.
        if size.use.trained and size.use.source.dtype != self.workload.dtype:
            return FP32 * (self.shard + size.largest)
        return self.itemsize * size.largest

    def while_sampling(self) -> float:
        workload, size = self.rollout, self.size
        assert isinstance(workload.config, SamplingConfig)
        per_response = workload.bytes_per_response(size)
        at_once = workload.responses_at_once(self.choices.cache_bytes)
        prompt = max(workload.longest_row - workload.config.rollout.new_tokens, 1)
        if size.use.has_turns or workload.config.env.is_interactive:
            prompt = workload.longest_row  # a later turn may be prefilled with all before it
        prefill = at_once * prompt
        if size.is_packed:
            prefill = min(prefill, GPU_SIZES.prefill_tokens + min(prompt, GPU_SIZES.prefill_tokens))
        # A chunk of a long prompt gets a copy of one layer's keys and values before it.
        earlier = max(prompt - prefill, 0) * workload.cache_per_token(size) / size.blocks
        forward = self._forward(prefill, split_over=1) + earlier
        if self.choices.keep_graphs:  # the kept weights are refreshed one tensor at a time
            refresh = self.itemsize * size.largest if self.zero.stage == 3 else 0
            return max(refresh, forward)
        in_passes = self.zero.stage < 3 or self.choices.samples_sharded
        weights = self._rollout_weights() + (self._gathered(training=False) if in_passes else 0)
        return weights + at_once * per_response + forward

    def while_inferring(self) -> float:
        budget = self.choices.inference_tokens or self.choices.micro_batch_tokens
        tokens = self.workload.pass_tokens(budget, training=False)
        logits: float = sum(self._logit_chunks(tokens, training=False))
        if isinstance(self.workload.config, DistillConfig):  # only the student's pass has logits
            logits = self._divergence(tokens, training=False) if self.size.use.trained else 0
        head = logits + 2 * FP32 * tokens * self.size.width
        return self._gathered(training=False) + max(self._forward(tokens), head)

    def while_updating(self) -> float:
        return self._training() if self.size.use.trained else self._teaching()

    def _teaching(self) -> float:
        """A teacher's pass, which comes before each of the student's training passes."""
        tokens = self.workload.pass_tokens(self.choices.micro_batch_tokens, training=True)
        return self._gathered(training=False) + self._forward(tokens)

    def _training(self) -> float:
        """The largest of three moments: in the head, in the top block, and at the embedding."""
        size, activations = self.size, self.size.activations
        tokens = self.workload.pass_tokens(self.choices.micro_batch_tokens, training=True)
        kept, backward = activations.kept, activations.backward
        if self.choices.gradient_checkpointing:
            kept, backward = self._checkpointed(tokens)
        of_images = self._kept_of_images()
        kept, backward = kept + of_images, backward + of_images
        # The head's input and its gradient, in the body's dtype and in fp32.
        at_head = tokens * (kept + (FP32 + self.itemsize) * size.width) + self._head(tokens)
        # A head that is tied to the embedding keeps its gradient until the embedding has one too.
        tied = self.itemsize * size.trained_head if size.is_tied else 0
        in_block = tokens * backward + tied + self._gradient_of(size.largest_trained_in_block)
        if self.is_tiled:  # the block's gradients are added up in fp32, and then rounded
            in_block += (FP32 + self.itemsize) * size.largest_block[1]
        if size.trains_encoder:  # its backward pass also takes one image at a time
            in_block += self.workload.image_tokens * size.encoder.inference
        # LoRA on experts makes a merged copy of one block's, and a gradient of that copy.
        in_block += 2 * self.itemsize * size.adapted_experts
        at_end = max(3 * tied, self._gradient_of(size.largest_trained))
        reduces_at_stage_2 = self.zero.stage == 2 and not self.sums_locally
        # One bucket fills while the other is sent.
        bucket = 2 * self.itemsize * self.bucket if reduces_at_stage_2 else 0
        moments = at_head, in_block, at_end, self._forward(tokens)
        return self._gathered(training=True) + bucket + max(moments)

    def while_stepping(self) -> float:
        size, ranks = self.size, self.workload.ranks
        if self.zero.stage == 0:
            return FP32 * min(size.trained, 500_000_000) if ranks > 1 else 0  # DeepSpeed's bucket
        if self.sums_locally:  # Muon's temporary tensors are about three of a matrix
            is_muon = self.workload.config.optimizer.kind == "muon"
            return 3 * FP32 * size.largest_trained_in_block if is_muon else 0
        if self.zero.stage == 3:
            # The norm of each shard is taken in fp64. Then a subgroup's gradients are copied.
            norm = FP64 * size.largest_trained / ranks
            return max(norm, FP32 * min(self.stepped, _ZERO3_SUBGROUP))
        norm = FP64 * min(size.largest_trained, size.trained / ranks)
        if self.zero.stage == 1:  # it reduces only now, into a tensor of its own
            return FP32 * (self.stepped + self.bucket) + max(norm, FP32 * size.largest_trained)
        return norm if self.is_16_bit else max(norm, FP32 * self.stepped)

    def _forward(self, tokens: float, split_over: int | None = None) -> float:
        """The peak of a pass that keeps nothing. The encoder takes one image at a time."""
        activations, ranks = self.size.activations, split_over or self.workload.group
        encoder = self.workload.image_tokens * self.size.encoder.inference
        each = activations.inference
        if self.is_tiled and tokens > GPU_SIZES.tile_tokens:
            # The embeddings, and a block's input and output.
            whole = 2.5 * activations.stream + activations.mixed
            each = max(
                whole + each * GPU_SIZES.tile_tokens / tokens,
                whole + activations.operands + self._exchanged(ranks),
            )
        return max(tokens * each, encoder)

    def _checkpointed(self, tokens: int) -> tuple[float, float]:
        """For each token, what the forward pass keeps, and the peak of the backward pass."""
        activations, stream = self.size.activations, self.size.activations.stream
        inputs, in_block = activations.block_inputs, activations.block_backward
        kept = inputs + stream
        if self.choices.offload_activations:  # a block's own, and the next on its way back
            kept, inputs = stream, min(inputs, 2 * stream)
        if not self.is_tiled:
            return kept, inputs + in_block
        # The gradients of a block's output and input, and its attention's tensors.
        whole = 2 * stream + activations.operands + 2 * activations.mixed
        others = in_block - stream - activations.operands - activations.mixed  # only a tile's
        in_tile = others * min(GPU_SIZES.tile_tokens / tokens, 1)
        in_attention = activations.operands + self._exchanged(self.workload.group)
        if self.workload.config.trainer != "sft":  # a shared prompt's keys are copied and summed
            in_attention += 2 * activations.operands
        return kept, inputs + whole + max(in_tile, in_attention)

    def _exchanged(self, ranks: int) -> float:
        """For each token, the copies that sequence parallelism makes of attention's tensors."""
        activations = self.size.activations
        return activations.operands + activations.mixed if ranks > 1 else 0

    def _rollout_weights(self) -> float:
        """The copies that last a whole rollout: gathered, split over a group, and merged."""
        size, ranks = self.size, self.rollout.group
        copied = size.parameters if self.zero.stage == 3 and not self.choices.samples_sharded else 0
        if ranks > 1:
            split = size.split(ranks)
            copied = max(copied - split.whole_elements, 0) + split.own_elements
        merged = size.merged / ranks if self.choices.merge_adapters else 0
        return self.itemsize * (copied + merged)

    def _kept_of_images(self) -> float:
        """What a trained encoder keeps for the backward pass, for each token of a row."""
        encoder, workload = self.size.encoder, self.workload
        kept = encoder.kept_checkpointed if self.choices.gradient_checkpointing else encoder.kept
        share = min(workload.image_tokens / workload.longest_row, 1)
        return kept * share if self.size.trains_encoder else 0

    def _gathered(self, training: bool) -> float:
        """The whole weights that a pass holds: gathered by stage 3, or dequantized."""
        zero, size = self.zero, self.size
        if zero.stage < 3:
            return self.itemsize * size.largest_quantized
        in_use = size.largest + min(zero.prefetch_size, zero.max_live_parameters)
        # The top layers stay for the backward pass. The distance counts both directions.
        kept = min(zero.max_reuse_distance / 2, zero.max_live_parameters) if training else 0
        if training:
            # Autograd saves a view of the experts' weights, which stage 3 cannot release.
            experts = size.experts_by_block or [0]
            is_recomputed = self.choices.gradient_checkpointing or size.adapted_experts
            kept = max(kept, max(experts) if is_recomputed else sum(experts))
        if self.choices.tiles:  # a block is gathered all at once
            kept = max(kept, size.largest_block[0] - size.largest)
        if size.trains_encoder:  # it is gathered all at once
            in_use += size.encoder.parameters
        sharded = size.parameters - size.parameters_below(zero.persistence_threshold)
        return self.itemsize * min(in_use + kept, sharded)

    def _gradient_of(self, elements: int) -> float:
        """A new gradient of one tensor, with the copies in which it is added up or sent."""
        gradient = self.itemsize * elements
        if self.zero.stage == 0 or self.sums_locally:
            return gradient
        widened = FP32 if self.is_16_bit else 0
        if self.zero.stage == 1:
            return gradient + widened * elements
        sent = max(elements, self.bucket)
        if self.zero.stage == 2:
            return gradient + (self.itemsize + widened) * sent
        return gradient + (widened * elements if elements > self.bucket else FP32 * sent)

    def _logit_chunks(self, tokens: int, training: bool) -> tuple[int, int]:
        """The bytes of the language head's largest two chunks of fp32 logits."""
        if self.size.use.head != "language":
            return 0, 0
        vocabulary = self.size.vocabulary
        scored = int(min(tokens, self.workload.rows_at_hand(training) * self.workload.new_tokens))
        first = min(scored, max(GPU_SIZES.logit_chunk // vocabulary, 1))
        return FP32 * vocabulary * first, FP32 * vocabulary * min(scored - first, first)

    def _head(self, tokens: int) -> float:
        """The peak of the language head's forward and backward pass: see `rlhf.models.head`."""
        first, second = self._logit_chunks(tokens, training=True)
        rounded = self.itemsize / FP32 if self.is_16_bit else 0  # the logits' gradient is rounded
        weight = FP32 * self.size.trained_head  # the weight's gradient, summed in fp32
        moments = [(1 + rounded) * first + weight, (1 + rounded) * weight]
        if isinstance(self.workload.config, RLConfig):
            moments.append(2 * first)  # the entropy needs the probabilities beside their logs
        if second:
            moments.append((1 + rounded) * first + second + weight)
            moments.append((1 + rounded) * second + 2 * weight)
        if isinstance(self.workload.config, DistillConfig):
            first = 0  # it has chunks of its own, and keeps no slopes
            moments = [self._divergence(tokens, training=True)]
        if not self.size.is_tied:
            moments.append(self._gradient_of(self.size.trained_head))
        slopes = 2 * first if self.size.has_soft_cap else 0
        return max(moments) + slopes

    def _divergence(self, tokens: int, training: bool) -> float:
        """The peak of comparing this student with its teacher: see `rlhf.models.divergence`."""
        workload = self.workload
        teacher = next(model for model in workload.models if not model.use.trained)
        scored = min(tokens, workload.rows_at_hand(training) * workload.new_tokens)
        vocabulary = max(model.vocabulary for model in workload.models)
        size = min(scored, chunk_tokens(vocabulary, GPU_SIZES))
        logits = FP32 * vocabulary * size
        # The teacher's hidden states, and at stage 3 its gathered head, stay for the backward pass.
        rows = scored + (vocabulary if self.choices.sharding_of(teacher.use).stage == 3 else 0)
        weight = FP32 * self.size.trained_head if training else 0  # its gradient, summed in fp32
        earlier = weight if scored > size else 0  # the sum over the chunks so far
        rounded = self.itemsize / FP32
        return self.itemsize * teacher.width * rows + max(
            3 * logits + earlier,  # both models' logits, and the divergence's temporary tensors
            rounded * logits + earlier + weight,
            (1 + rounded) * weight if self.is_16_bit else weight,
        )

"""Search for the fastest choices that fit, among those that the user left open."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from rlhf.config.schema import DistillConfig, SamplingConfig
from rlhf.config.sections import DeepSpeedConfig
from rlhf.planning.estimate import bytes_by_phase, fits, fits_host, host_bytes, peak
from rlhf.planning.hardware import GIB, Hardware, round_down
from rlhf.planning.parallel import sequence_degrees, tensor_degrees
from rlhf.planning.timing import seconds_by_phase
from rlhf.planning.trees import tree_tokens
from rlhf.planning.workload import Choices, Workload

# Powers of two, so that a little more or less free memory seldom changes a run's rounding.
TOKEN_BUDGETS = (256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)
# A narrow model needs more tokens before its kernels take longer than Python takes to launch them.
# A pass with both this many tokens and this many tokens × hidden size gets no faster.
_FULL_TOKENS, _FULL_ELEMENTS = 16384, 2**26
_USUAL_TOKENS = 4096
CPU_TOKENS, CPU_CACHE_BYTES = 1024, 2 * GIB
# On a CPU, models of at most so many parameters take passes of so many tokens instead.
_CPU_TOKENS_OF_SMALL_MODELS = {50_000_000: 4096, 200_000_000: 2048}

_SAVINGS = ("gradient_checkpointing", "tiles", "offload_activations")

# Stage, offload_optimizer and offload_parameters.
_SHARDINGS: tuple[tuple[Literal[2, 3], bool, bool], ...] = (
    (2, False, False),
    (3, False, False),
    (2, True, False),
    (3, True, False),
    (3, False, True),
    (3, True, True),
)


def choose(workload: Workload, hardware: Hardware) -> Choices:
    """The fastest choices that fit. If none do, those that come nearest.

    Ranks that share rows can't recover from a lack of memory. So parallelism, like tiles and
    offloaded activations, is tried only for a job that has long rows or is short of memory.
    """

    def fastest(is_strained: bool) -> Choices:
        each = (_candidates(workload, zero, is_strained) for zero in _shardings(workload))
        return _fastest(workload, hardware, list(itertools.chain(*each)))

    if workload.longest_row > _FULL_TOKENS:
        return fastest(is_strained=True)
    plain = fastest(is_strained=False)
    is_slow = plain.deepspeed.offload_optimizer or plain.deepspeed.offload_parameters
    is_slow = is_slow or bool(workload.samplers and plain.samples_sharded)
    return fastest(is_strained=True) if is_slow or not fits(workload, hardware, plain) else plain


def choose_for_cpu(workload: Workload, hardware: Hardware) -> Choices:
    """Fixed budgets. The two options that hold a whole model may take half the free memory."""
    config = workload.config
    zero = next(_shardings(workload))
    local = _can_accumulate_locally(workload, zero)
    local = local and 4 * sum(model.trained for model in workload.trained) < hardware.free // 2
    [sequence], [tensor] = sequence_degrees(workload, False), tensor_degrees(workload, False)
    gather = tensor == 1 and _gather_setting(workload, zero)
    if gather is None:
        whole = workload.dtype.itemsize * max(model.parameters for model in workload.samplers)
        gather = whole < hardware.free // 2
    largest = max((model.parameters for model in workload.models), default=0)
    larger_passes = (x for size, x in _CPU_TOKENS_OF_SMALL_MODELS.items() if largest <= size)
    tokens = config.train.micro_batch_tokens or next(larger_passes, CPU_TOKENS)
    tiles = bool(config.model.offload_activations)  # the activations are in CPU memory anyway
    checkpointing = tiles or bool(config.model.gradient_checkpointing)
    choices = Choices(zero, checkpointing, tokens, local, CPU_CACHE_BYTES, gather)
    choices = replace(choices, tiles=tiles, sequence_parallel=sequence, tensor_parallel=tensor)
    return replace(choices, tree_tokens=tree_tokens(workload, hardware, choices, on_gpu=False))


def choose_budgets(workload: Workload, hardware: Hardware, choices: Choices) -> Choices:
    """`choices`, with everything chosen anew that can still change once models are loaded."""
    built_in = (
        *_SAVINGS,
        "accumulate_locally",
        "frozen_stage",
        "sequence_parallel",
        "tensor_parallel",
    )
    given = {name: getattr(choices, name) for name in built_in}
    candidates = _candidates(workload, choices.deepspeed, False, **given)
    return _fastest(workload, hardware, list(candidates))


def _candidates(
    workload: Workload, zero: DeepSpeedConfig, is_strained: bool, **given: Any
) -> Iterator[Choices]:
    """Every combination of what is not `given`, each with its smallest budgets."""
    config, gather = workload.config, _gather_setting(workload, zero)
    has_graphs = workload.samplers and all(model.is_packed for model in workload.samplers)
    options: dict[str, list[Any]] = {
        "sequence_parallel": sequence_degrees(workload, is_strained),
        "tensor_parallel": tensor_degrees(workload, is_strained),
        "accumulate_locally": _both_if(_can_accumulate_locally(workload, zero)),
        "frozen_stage": _frozen_stages(workload, zero),
        "gather_for_rollout": _both_if(gather is None, gather),
        "keep_graphs": _both_if(has_graphs),
        "merge_adapters": _both_if(any(model.merged for model in workload.samplers)),
    }
    options |= {name: [value] for name, value in given.items()}
    tokens = config.train.micro_batch_tokens or TOKEN_BUDGETS[0]
    tree = None if config.train.micro_batch_tokens else 0
    savings = [{}] if given else _savings(workload, is_strained)
    for saving, *values in itertools.product(savings, *options.values()):
        chosen = saving | dict(zip(options, values, strict=True))
        rollout = workload.in_groups(chosen["tensor_parallel"])
        cache = rollout.cache_for(rollout.rows if chosen["keep_graphs"] else 1)
        choices = Choices(
            zero, micro_batch_tokens=tokens, cache_bytes=cache, tree_tokens=tree, **chosen
        )
        lacks_weights = choices.samples_sharded and (choices.keep_graphs or choices.merge_adapters)
        if not lacks_weights and not (choices.gather_for_rollout and choices.tensor_parallel > 1):
            yield choices


def _savings(workload: Workload, is_strained: bool) -> list[dict[str, Any]]:
    """The ways to save activations that the user allows. Each adds one more of `_SAVINGS`."""
    model = workload.config.model
    can_checkpoint = workload.trained and all(x.has_blocks for x in workload.trained)
    least = 3 if model.offload_activations else int(bool(model.gradient_checkpointing))
    most = 1
    if model.gradient_checkpointing is False or (workload.trained and not can_checkpoint):
        most = 0
    elif is_strained:
        most = 3 if workload.trained and model.offload_activations is None else 2
    counts = range(least, max(least, most) + 1)
    return [{name: place < count for place, name in enumerate(_SAVINGS)} for count in counts]


def _both_if(is_open: object, setting: bool | None = False) -> list[bool]:
    return [False, True] if is_open else [bool(setting)]


def _frozen_stages(workload: Workload, zero: DeepSpeedConfig) -> list[int | None]:
    given, uses = workload.config.deepspeed, [model.use for model in workload.models]
    is_open = given.auto and given.stage == 2 and workload.ranks > 1 and not zero.offload_parameters
    if not is_open or {x.trained or x.samples for x in uses} != {True, False}:
        return [None]
    if zero.stage == 3:
        return [None, 2]
    # A teacher runs inside its student's passes, which at stage 2 are taken to be free to repeat.
    return [None] if isinstance(workload.config, DistillConfig) else [None, 3]


def _fastest(workload: Workload, hardware: Hardware, candidates: list[Choices]) -> Choices:
    def is_possible(choices: Choices) -> bool:
        if choices.keep_graphs and workload.config.train.micro_batch_tokens:
            # Whoever asks for small passes after running out of memory wants to keep the saving.
            tokens = max(choices.micro_batch_tokens, _USUAL_TOKENS)
            choices = replace(choices, micro_batch_tokens=tokens)
        return fits(workload, hardware, choices)

    if fitting := [_enlarge(workload, hardware, x) for x in candidates if is_possible(x)]:
        seconds = [sum(seconds_by_phase(workload, hardware, x).values()) for x in fitting]
        # Long rows can take a terabyte of CPU memory, which a gain of 2% is not worth.
        bound = min(seconds) * (1.02 if workload.longest_row > _FULL_TOKENS else 1)
        near = [(y, x) for x, y in zip(fitting, seconds, strict=True) if y <= bound]
        return min(near, key=lambda item: (host_bytes(workload, item[1]), item[0]))[1]
    # The job may still run, as when its responses end early. So it is not slowed down for a
    # saving that is too small to matter.
    possible = [x for x in candidates if fits_host(workload, hardware, x)] or candidates
    least = min(peak(workload, x) for x in possible)
    return next(x for x in possible if peak(workload, x) <= 1.05 * least)


def _enlarge(workload: Workload, hardware: Hardware, choices: Choices) -> Choices:
    """The largest budgets that fit. Each is for another phase, so they don't compete."""
    width = min(model.width for model in workload.models)
    useful = [x for x in TOKEN_BUDGETS if x <= max(_FULL_TOKENS, _FULL_ELEMENTS // width)]

    def with_largest(budget: str, choices: Choices) -> Choices:
        larger = [x for x in reversed(useful) if x > choices.micro_batch_tokens]
        options = (replace(choices, **{budget: x}) for x in larger)  # type: ignore[arg-type]
        return next((x for x in options if fits(workload, hardware, x)), choices)

    if not workload.config.train.micro_batch_tokens:
        choices = with_largest("inference_tokens", with_largest("micro_batch_tokens", choices))
        choices = replace(
            choices, tree_tokens=tree_tokens(workload, hardware, choices, on_gpu=True)
        )
    if workload.samplers:
        choices = replace(choices, cache_bytes=_largest_cache(workload, hardware, choices))
    return choices


def _largest_cache(workload: Workload, hardware: Hardware, choices: Choices) -> int:
    workload = workload.in_groups(choices.tensor_parallel)

    def room_left(responses: int) -> int:
        with_cache = replace(choices, cache_bytes=workload.cache_for(responses))
        return hardware.usable - bytes_by_phase(workload, with_cache, only="rollout")["rollout"]

    counts = range(1, workload.rows + 1)
    responses = bisect.bisect_left(counts, True, key=lambda count: room_left(count) < 0)
    if responses < workload.rows:
        return workload.cache_for(round_down(responses))
    # All of a step's responses fit. What is left serves a program that asks for more at once.
    return workload.cache_for(responses) + round_down(room_left(responses) // 2)


def _shardings(workload: Workload) -> Iterator[DeepSpeedConfig]:
    """First the user's settings as they stand, and then what `deepspeed=auto` may add to them."""
    given = workload.config.deepspeed
    plain = replace(
        given,
        auto=False,
        offload_optimizer=bool(given.offload_optimizer),
        offload_parameters=bool(given.offload_parameters),
    )
    yield plain
    for stage, optimizer, parameters in _SHARDINGS if given.auto else ():
        allowed = (
            given.stage in (2, stage)
            and not (stage == 3 and workload.config.model.quantize)
            and not (workload.config.optimizer.kind == "muon" and (stage == 3 or optimizer))
            and given.offload_optimizer in (None, optimizer)
            and given.offload_parameters in (None, parameters)
        )
        saves_nothing = (optimizer and not workload.trained) or (
            workload.ranks == 1 and not optimizer and not parameters
        )
        if allowed and not saves_nothing:
            other = replace(
                plain, stage=stage, offload_optimizer=optimizer, offload_parameters=parameters
            )
            if other != plain:
                yield other


def _gather_setting(workload: Workload, zero: DeepSpeedConfig) -> bool | None:
    """Whether the policy is gathered for a rollout, or None if the plan is to decide."""
    if zero.stage < 3 or not workload.samplers:
        return False
    assert isinstance(workload.config, SamplingConfig)
    gather = workload.config.rollout.gather
    return None if gather == "auto" else gather


def _can_accumulate_locally(workload: Workload, zero: DeepSpeedConfig) -> bool:
    is_a_choice = workload.ranks > 1 or zero.offload_optimizer
    return bool(zero.stage == 2 and workload.trained and is_a_choice)

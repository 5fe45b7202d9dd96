"""Search for the cheapest choices that fit, among those that the user left open."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from rlhf.config.schema import SamplingConfig
from rlhf.config.sections import DeepSpeedConfig
from rlhf.planning.estimate import bytes_by_phase, host_bytes
from rlhf.planning.hardware import GIB, Hardware
from rlhf.planning.workload import Choices, Workload

# Powers of two, so that a little more or less free memory seldom changes a run's rounding.
TOKEN_BUDGETS = (256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)
# A narrow model needs more tokens before its kernels take longer than Python takes to launch them.
# A pass with both this many tokens and this many tokens × hidden size gets no faster.
_FULL_TOKENS, _FULL_ELEMENTS = 16384, 2**26
# From this size on, a pass computes for long enough to be worth sending weights or gradients for.
EFFICIENT_TOKENS = 4096
CPU_TOKENS, CPU_CACHE_BYTES = 1024, 2 * GIB
# On a CPU, models of at most so many parameters take passes of so many tokens instead.
_CPU_TOKENS_OF_SMALL_MODELS = {50_000_000: 4096, 200_000_000: 2048}

# Stage, offload_optimizer and offload_parameters, from the fastest to the most frugal.
_SHARDINGS: tuple[tuple[Literal[2, 3], bool, bool], ...] = (
    (2, False, False),
    (3, False, False),
    (2, True, False),
    (3, True, False),
    (3, False, True),
    (3, True, True),
)


def choose(workload: Workload, hardware: Hardware) -> Choices:
    """The cheapest choices that fit. If none do, those that come nearest."""
    setting = workload.config.model.gradient_checkpointing
    can_checkpoint = workload.trained and all(model.has_blocks for model in workload.trained)
    checkpointing = [False, True] if setting is None and can_checkpoint else [bool(setting)]
    smallest = [
        _smallest(workload, zero, x) for zero in _shardings(workload) for x in checkpointing
    ]
    fitting = (enlarge(workload, hardware, x) for x in smallest if fits(workload, hardware, x))
    best = next(fitting, None)
    if best is None:
        # The job may still run, as when its responses end early. So it is not slowed down for a
        # saving that is too small to matter.
        possible = [x for x in smallest if fits_host(workload, hardware, x.deepspeed)] or smallest
        least = min(peak(workload, x) for x in possible)
        return next(x for x in possible if peak(workload, x) <= 1.05 * least)
    if _communicates_every_pass(workload, best) and best.micro_batch_tokens < EFFICIENT_TOKENS:
        other = next(fitting, best)
        if other.deepspeed == best.deepspeed and other.micro_batch_tokens > best.micro_batch_tokens:
            return other  # the same with gradient checkpointing
    return best


def choose_for_cpu(workload: Workload, hardware: Hardware) -> Choices:
    """Fixed budgets. The two options that hold a whole model may take half the free memory."""
    config = workload.config
    zero = next(_shardings(workload))
    local = _can_accumulate_locally(workload, zero)
    local = local and 4 * sum(model.trained for model in workload.trained) < hardware.free // 2
    gather = _gather_setting(workload, zero)
    if gather is None:
        whole = workload.dtype.itemsize * max(model.parameters for model in workload.samplers)
        gather = whole < hardware.free // 2
    largest = max((model.parameters for model in workload.models), default=0)
    larger_passes = (x for size, x in _CPU_TOKENS_OF_SMALL_MODELS.items() if largest <= size)
    tokens = config.train.micro_batch_tokens or next(larger_passes, CPU_TOKENS)
    checkpointing = bool(config.model.gradient_checkpointing)
    return Choices(zero, checkpointing, tokens, local, CPU_CACHE_BYTES, gather)


def choose_budgets(workload: Workload, hardware: Hardware, choices: Choices) -> Choices:
    """`choices`, with everything chosen anew that can still change once models are loaded."""
    smallest = _smallest(workload, choices.deepspeed, choices.gradient_checkpointing)
    local = choices.accumulate_locally  # the engines were made for it
    enlarged = enlarge(workload, hardware, replace(smallest, accumulate_locally=local))
    return replace(enlarged, accumulate_locally=local)


def peak(workload: Workload, choices: Choices) -> int:
    return max(bytes_by_phase(workload, choices).values())


def fits(workload: Workload, hardware: Hardware, choices: Choices) -> bool:
    return peak(workload, choices) <= hardware.usable and fits_host(
        workload, hardware, choices.deepspeed
    )


def fits_host(workload: Workload, hardware: Hardware, zero: DeepSpeedConfig) -> bool:
    return hardware.host_free is None or host_bytes(workload, zero) <= hardware.host_free


def enlarge(workload: Workload, hardware: Hardware, choices: Choices) -> Choices:
    """Spend the memory that `choices` leave free on speed, the most rewarding use first."""
    width = min(model.width for model in workload.models)
    useful = [x for x in TOKEN_BUDGETS if x <= max(_FULL_TOKENS, _FULL_ELEMENTS // width)]
    budgets = [] if workload.config.train.micro_batch_tokens else useful

    def attempt(**changes: int) -> None:
        nonlocal choices
        larger = replace(choices, **changes)  # type: ignore[arg-type]
        if fits(workload, hardware, larger):
            choices = larger

    def raise_tokens(limit: int) -> None:
        for tokens in budgets:
            if choices.micro_batch_tokens < tokens <= limit:
                attempt(micro_batch_tokens=tokens)

    raise_tokens(EFFICIENT_TOKENS // 4)
    if _can_accumulate_locally(workload, choices.deepspeed):
        attempt(accumulate_locally=True)
    raise_tokens(EFFICIENT_TOKENS)
    if _gather_setting(workload, choices.deepspeed) is None:
        # Sampling from sharded weights is several times slower, so it is worth a smaller cache.
        attempt(
            gather_for_rollout=True, cache_bytes=workload.cache_for(math.ceil(workload.rows / 4))
        )
    if _can_keep_graphs(workload, hardware, choices):
        attempt(keep_graphs=True, cache_bytes=workload.cache_for(workload.rows))
    raise_tokens(TOKEN_BUDGETS[-1])
    for tokens in reversed(budgets):
        if tokens > (choices.inference_tokens or choices.micro_batch_tokens):
            attempt(inference_tokens=tokens)
    if workload.samplers:
        choices = replace(choices, cache_bytes=_largest_cache(workload, hardware, choices))
    return choices


def _can_keep_graphs(workload: Workload, hardware: Hardware, choices: Choices) -> bool:
    """Whether a rollout uses graphs, and their memory fits beside passes of an efficient size.

    That size counts even if the user has asked for smaller passes. Whoever does so after running
    out of memory must not see the saving spent here.
    """
    if not workload.samplers or not all(model.is_packed for model in workload.samplers):
        return False
    if choices.deepspeed.stage == 3 and not choices.gather_for_rollout:
        return False
    tokens = max(choices.micro_batch_tokens, EFFICIENT_TOKENS)
    cache = workload.cache_for(workload.rows)
    kept = replace(choices, keep_graphs=True, micro_batch_tokens=tokens, cache_bytes=cache)
    return fits(workload, hardware, kept)


def _largest_cache(workload: Workload, hardware: Hardware, choices: Choices) -> int:
    def room_left(responses: int) -> int:
        with_cache = replace(choices, cache_bytes=workload.cache_for(responses))
        return hardware.usable - bytes_by_phase(workload, with_cache)["rollout"]

    counts = range(1, workload.rows + 1)
    responses = bisect.bisect_left(counts, True, key=lambda count: room_left(count) < 0)
    if responses < workload.rows:
        return workload.cache_for(_round_down(responses))
    # All of a step's responses fit. What is left serves a program that asks for more at once.
    return workload.cache_for(responses) + _round_down(room_left(responses) // 2)


def _smallest(workload: Workload, zero: DeepSpeedConfig, checkpointing: bool) -> Choices:
    tokens = workload.config.train.micro_batch_tokens or TOKEN_BUDGETS[0]
    gather = bool(_gather_setting(workload, zero))
    return Choices(zero, checkpointing, tokens, False, workload.cache_for(1), gather)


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
    return zero.stage == 2 and workload.ranks > 1 and bool(workload.trained)


def _communicates_every_pass(workload: Workload, choices: Choices) -> bool:
    zero = choices.deepspeed
    if zero.stage == 3 or zero.offload_optimizer:
        return True
    return _can_accumulate_locally(workload, zero) and not choices.accumulate_locally


def _round_down(number: int) -> int:
    """To its three leading bits, so that the number seldom changes from one start to the next."""
    shift = max(number.bit_length() - 3, 0)
    return number >> shift << shift

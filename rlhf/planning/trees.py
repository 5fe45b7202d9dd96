"""How far a pass may exceed its budget, so that rows with a long prefix can share it."""

import math
from bisect import bisect_left
from dataclasses import replace

from rlhf.config.schema import SamplingConfig
from rlhf.engine.split import NEGLIGIBLE, SLACK
from rlhf.planning.activations import typical_bytes
from rlhf.planning.estimate import fits
from rlhf.planning.hardware import Hardware, round_down
from rlhf.planning.workload import Choices, Workload

_STEP = 256  # tokens


def tree_tokens(
    workload: Workload, hardware: Hardware, choices: Choices, on_gpu: bool
) -> int | None:
    """The most tokens that fit and could be of use. None if the user has set the budget.

    A CPU has no estimate, and gives a pass up to half of its free memory.
    """
    config, row = workload.config, workload.longest_row
    if config.train.micro_batch_tokens or not workload.models:
        return None
    row = math.ceil(row / choices.sequence_parallel)  # like the budgets, it is for one rank
    sizes = range(choices.micro_batch_tokens, NEGLIGIBLE * row + _STEP, _STEP)

    def is_too_large(tokens: int) -> bool:
        if on_gpu:
            larger = replace(choices, micro_batch_tokens=tokens, inference_tokens=tokens)
            return not fits(workload, hardware, larger)
        each = (
            typical_bytes(x.module, config, workload.dtype, x.use.trained) for x in workload.models
        )
        return tokens > SLACK * row + _STEP and tokens * max(each) > round_down(hardware.free // 2)

    fitting = sizes[: bisect_left(sizes, True, key=is_too_large)]
    return fitting[-1] if fitting else 0


def with_whole_groups(workload: Workload, choices: Choices) -> Choices:
    """`choices`, with the passes that a prompt's samples will take. They are what to estimate."""
    config = workload.config
    if not isinstance(config, SamplingConfig):
        return choices
    prompt = workload.certain_row
    group = prompt + config.samples * config.rollout.new_tokens
    own = math.ceil(min(group, NEGLIGIBLE * prompt) / choices.sequence_parallel)
    tokens = max(choices.micro_batch_tokens, min(own, choices.tree_tokens or 0))
    inference = max(tokens, choices.inference_tokens or 0)
    return replace(choices, micro_batch_tokens=tokens, inference_tokens=inference)

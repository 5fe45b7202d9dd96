"""The degrees of sequence and of tensor parallelism that a job can have."""

import logging
from typing import Any

from rlhf.config.schema import SamplingConfig
from rlhf.errors import RLHFError
from rlhf.planning.sizes import ModelSize
from rlhf.planning.workload import Workload

log = logging.getLogger(__name__)

SEQUENCE, TENSOR = "deepspeed.sequence_parallel", "rollout.tensor_parallel"
_NODE = 8  # the most GPUs that share a fast link, which two sums in each block of each token need


def sequence_degrees(workload: Workload, is_open: bool) -> list[int]:
    """The user's, or else 1, and if `is_open` all that could be of use.

    Raises:
        RLHFError: If the user's is not possible.
    """
    causal = [x for x in workload.models if x.use.source.is_causal]
    # An encoder's rows are short. Beside other models, a frozen one simply runs them whole.
    models = [x for x in workload.models if x in causal or x.use.trained or not causal]
    if given := workload.config.deepspeed.sequence_parallel:
        _require_divisor(SEQUENCE, given, workload.ranks)
        for model in models if given > 1 else ():
            _require(model, SEQUENCE, model.why_not_parallel)
        return [given]
    if not is_open or any(model.why_not_parallel for model in models):
        return [1]
    return _divisors(workload.ranks, most=min(model.heads for model in models))


def tensor_degrees(workload: Workload, is_open: bool) -> list[int]:
    """The same for the policy in a rollout."""
    config = workload.config
    if not workload.samplers or not isinstance(config, SamplingConfig):
        return [1]
    if given := config.rollout.tensor_parallel:
        _require_divisor(TENSOR, given, workload.ranks)
        for policy in workload.samplers if given > 1 else ():
            _require(policy, TENSOR, policy.why_not_parallel or policy.split(given).problem)
        return [given]
    is_ruled_out = workload.wants_exact or config.model.quantize or config.rollout.gather != "auto"
    if not is_open or is_ruled_out or any(x.why_not_parallel for x in workload.samplers):
        return [1]
    _, *degrees = _divisors(workload.ranks, _NODE)
    return [1, *(x for x in degrees if not any(y.split(x).problem for y in workload.samplers))]


def give_up(model_config: Any, setting: str, problem: str, is_required: bool) -> None:
    """For a model that can't be split. A degree that only the plan wanted gets a warning."""
    text = f"{setting} can't serve {model_config.name_or_path}, a {model_config.model_type} model"
    if is_required:
        raise RLHFError(f"{text}: {problem}. Set {setting}=1.")
    log.warning("%s: %s. The run goes on without it, and may be slower or not fit.", text, problem)


def _require(model: ModelSize, setting: str, problem: str | None) -> None:
    if problem:
        give_up(model.use.source.config, setting, problem, is_required=True)


def _require_divisor(setting: str, degree: int, ranks: int) -> None:
    if ranks % degree:
        raise RLHFError(f"{setting}={degree} must divide the number of ranks, which is {ranks}.")


def _divisors(ranks: int, most: int) -> list[int]:
    return [x for x in range(1, min(ranks, most) + 1) if ranks % x == 0]

"""Make a job's memory plan, or take it from the checkpoint that the job resumes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from rlhf.config.schema import Config, flatten
from rlhf.engine.ranks import Ranks
from rlhf.errors import RLHFError
from rlhf.planning import advice
from rlhf.planning.choose import choose, choose_budgets, choose_for_cpu
from rlhf.planning.estimate import bytes_by_phase, fits, host_bytes
from rlhf.planning.hardware import GIB, Hardware
from rlhf.planning.models import ModelUse
from rlhf.planning.parallel import SEQUENCE, TENSOR
from rlhf.planning.timing import seconds_by_phase
from rlhf.planning.trees import with_whole_groups
from rlhf.planning.workload import Choices, Workload
from rlhf.precision.dtypes import NAMES, body_dtype

log = logging.getLogger(__name__)

# The settings that a plan depends on, by prefix.
_SETTINGS = (
    *("deepspeed.auto", "deepspeed.stage", "deepspeed.offload_", "deepspeed.bucket_size"),
    *("deepspeed.persistence_threshold", "deepspeed.prefetch_size", "deepspeed.max_"),
    *("model.gradient_checkpointing", "model.fast_paths", "numerics.fp32_residual"),
    *("train.micro_batch_", "rollout.gather", "rollout.batch_size", "ppo.minibatches"),
)
# A plan that was made before these existed still holds, so they count only if they are set.
_OPTIONAL_SETTINGS = ("model.offload_activations", SEQUENCE, TENSOR)
_SHARDING = ("stage", "offload_optimizer", "offload_parameters")
_BUDGETS = [x.name for x in fields(Choices) if x.name != "deepspeed"]


@dataclass(frozen=True)
class MemoryPlan(Choices):
    """How a job uses each rank's memory. On a CPU there is no estimate, and no `hardware`."""

    fits: bool = True  # whether the estimate leaves the margin free in every phase
    gib: dict[str, float] = field(default_factory=dict)  # the estimate for one GPU, by phase
    seconds: dict[str, float] = field(default_factory=dict)  # for one step, by phase
    rollout_rows: int | None = None  # most responses at once, for a sampler that runs padded
    kept_cache_tokens: int = 0  # the size of the KV cache that `keep_graphs` leaves allocated
    kept_cache_rows: int = 0  # the responses that it is made for
    host_gib: float = 0.0  # the CPU memory that one rank offloads to
    made_for: dict[str, Any] = field(default_factory=dict)  # a resumed run replans if this differs
    hardware: Hardware | None = None  # the GPUs as they were before any model was loaded

    def to_json(self) -> dict[str, Any]:
        """As a checkpoint stores it, and as `rlhf doctor --json` prints it."""
        return {
            "fits": self.fits,
            **{name: getattr(self.deepspeed, name) for name in _SHARDING},
            **{name: getattr(self, name) for name in _BUDGETS},
            "gib": dict(self.gib),
            "peak_gib": max(self.gib.values(), default=None),
            "host_gib": self.host_gib,
            "seconds": dict(self.seconds),
            "made_for": dict(self.made_for),
        }


def plan_run(
    config: Config,
    models: Sequence[ModelUse],
    ranks: Ranks,
    longest_row: int,
    saved: dict[str, Any] | None = None,
    image_tokens: int = 0,
) -> MemoryPlan:
    """Plan a job for the devices that it runs on. Collective: every rank gets the same plan.

    `saved` is `to_json()` of the plan in the checkpoint that the job resumes, if it has one.

    Raises:
        RLHFError: If the job clearly cannot fit, unless `train.check_memory` is false.
    """
    hardware, on_gpu = Hardware.measure(ranks), ranks.device.type == "cuda"
    dtype = body_dtype(config.precision, ranks.device)
    with ranks.together():
        workload = Workload.of(
            config, models, dtype, ranks.size, longest_row, ranks.device, image_tokens
        )
    made_for = _made_for(workload, hardware, ranks.device.type)
    rollout_rows = None
    if saved is not None and saved.get("made_for") == made_for:
        rollout_rows = saved.get("rollout_rows")
        sharding = {name: saved[name] for name in _SHARDING}
        zero = replace(config.deepspeed, auto=False, **sharding)
        choices = Choices(zero, **{name: saved[name] for name in _BUDGETS})
    elif not models:  # as in scoring with reward functions alone
        return MemoryPlan(**vars(choose_for_cpu(workload, hardware)), made_for=made_for)
    else:
        choices = choose(workload, hardware) if on_gpu else choose_for_cpu(workload, hardware)
    plan = _announce(workload, hardware, choices, ranks)
    return replace(plan, rollout_rows=rollout_rows or plan.rollout_rows)


def replan(
    plan: MemoryPlan, config: Config, models: Sequence[ModelUse], ranks: Ranks
) -> MemoryPlan:
    """`plan`, with smaller budgets if a model has turned out to need fp32 attention. Collective.

    That shows only once the model is loaded, so the sharding and checkpointing have to stay.
    """
    in_fp32 = _with_fp32_attention(models)
    if plan.made_for["fp32_attention"] == in_fp32:
        return plan
    if plan.hardware is None:  # a CPU's budgets are fixed
        return replace(plan, made_for=plan.made_for | {"fp32_attention": in_fp32})
    dtype = body_dtype(config.precision, ranks.device)
    row, image_tokens = plan.made_for["longest_row"], plan.made_for.get("image_tokens", 0)
    workload = Workload.of(config, models, dtype, ranks.size, row, ranks.device, image_tokens)
    choices = choose_budgets(workload, plan.hardware, plan)
    if plan.fits and not fits(workload, plan.hardware, choices):
        log.warning("Set numerics.fp32_attention=true, so that the plan allows for it in advance.")
    return _announce(workload, plan.hardware, choices, ranks)


def _announce(workload: Workload, hardware: Hardware, choices: Choices, ranks: Ranks) -> MemoryPlan:
    """The plan of these choices. On GPUs it is logged, or refused if it clearly cannot fit."""
    made_for = _made_for(workload, hardware, ranks.device.type)
    if ranks.device.type != "cuda":
        return MemoryPlan(**vars(choices), made_for=made_for)
    plan = replace(assess(workload, hardware, choices), made_for=made_for, hardware=hardware)
    plan = ranks.gather(plan)[0]  # hosts with other libraries installed might differ
    if workload.config.train.check_memory and advice.is_hopeless(workload, hardware, plan):
        raise RLHFError(f"{advice.shortage(workload, hardware, plan)} {advice.TRY_ANYWAY}")
    log.info("%s", "\n".join(advice.summary(workload, hardware, plan)))
    if note := advice.missing_kernels(workload):
        log.warning("%s", note)
    if not plan.fits:
        log.warning("%s", advice.shortage(workload, hardware, plan))
    return plan


def assess(workload: Workload, hardware: Hardware, choices: Choices) -> MemoryPlan:
    """`choices`, with their estimate."""
    rollout_rows = None
    if not all(model.is_packed for model in workload.samplers):
        at_once = workload.responses_at_once(choices.cache_bytes)
        rollout_rows = at_once if at_once < workload.rows else None
    seconds = seconds_by_phase(workload, hardware, choices)
    sizes = bytes_by_phase(workload, with_whole_groups(workload, choices))
    rollout = workload.in_groups(choices.tensor_parallel)
    kept_rows = rollout.responses_at_once(choices.cache_bytes) if choices.keep_graphs else 0
    return MemoryPlan(
        **vars(choices),
        rollout_rows=rollout_rows,
        kept_cache_tokens=rollout.cache_tokens(choices.cache_bytes) if choices.keep_graphs else 0,
        kept_cache_rows=kept_rows,
        fits=fits(workload, hardware, choices),
        gib={phase: _in_gib(size) for phase, size in sizes.items()},
        seconds={phase: float(f"{x:.4g}") for phase, x in seconds.items()},
        host_gib=_in_gib(host_bytes(workload, with_whole_groups(workload, choices))),
    )


def _in_gib(size: int) -> float:
    return float(f"{size / GIB:.4g}")


def _made_for(workload: Workload, hardware: Hardware, device: str) -> dict[str, Any]:
    """The free memory is left out: it differs a little from one start to the next."""
    settings = flatten(workload.config)
    return {
        "device": device,
        "ranks": hardware.ranks,
        "device_gib": float(f"{hardware.total / GIB:.2g}"),
        "dtype": NAMES[workload.dtype],
        "longest_row": workload.longest_row,
        **({"image_tokens": workload.image_tokens} if workload.image_tokens else {}),
        "models": [model.use.name for model in workload.models],
        "fp32_attention": _with_fp32_attention([model.use for model in workload.models]),
        **{key: x for key, x in settings.items() if key.startswith(_SETTINGS)},
        **{key: settings[key] for key in _OPTIONAL_SETTINGS if settings.get(key) is not None},
    }


def _with_fp32_attention(models: Sequence[ModelUse]) -> list[str]:
    return [model.name for model in models if model.fp32_attention]

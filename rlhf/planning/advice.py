"""Put a plan into words, and find the settings that would make a job fit."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from typing import Any

from rlhf.config.schema import Config, SamplingConfig
from rlhf.config.sections import DeepSpeedConfig
from rlhf.errors import RLHFError
from rlhf.planning.choose import TOKEN_BUDGETS, choose
from rlhf.planning.estimate import bytes_by_phase, fits, fits_host, host_bytes, peak
from rlhf.planning.hardware import GIB, Hardware
from rlhf.planning.parallel import SEQUENCE, TENSOR
from rlhf.planning.sizes import ModelSize
from rlhf.planning.timing import seconds_by_phase
from rlhf.planning.trees import with_whole_groups
from rlhf.planning.workload import Choices, Workload

TRY_ANYWAY = "This is an estimate: to try all the same, set train.check_memory=false."
_LORA_RANK = 16
_MOST_GPUS = 1024


def summary(workload: Workload, hardware: Hardware, choices: Choices) -> list[str]:
    """The plan in a few lines."""
    zero = choices.deepspeed
    parts = [f"ZeRO stage {zero.stage}"]
    if zero.offload_optimizer:
        parts.append("optimizer offloaded")
    if zero.offload_parameters:
        parts.append("weights offloaded")
    if choices.frozen_stage:
        parts.append(f"frozen models {'sharded' if choices.frozen_stage == 3 else 'whole'}")
    if choices.gradient_checkpointing and workload.trained:
        parts.append("gradient checkpointing")
    if choices.tiles:
        parts.append("blocks in tiles")
    if choices.offload_activations:
        parts.append("activations offloaded")
    if choices.sequence_parallel > 1:
        parts.append(f"rows split over {choices.sequence_parallel} ranks")
    parts.append(f"{choices.micro_batch_tokens:,} tokens per pass")
    if choices.inference_tokens:
        parts[-1] += f" ({choices.inference_tokens:,} in inference)"
    if zero.stage == 2 and workload.ranks > 1 and workload.trained:
        parts.append(f"gradients sent once per {'step' if choices.accumulate_locally else 'pass'}")
    if workload.samplers:
        at_once = workload.in_groups(choices.tensor_parallel).responses_at_once(choices.cache_bytes)
        parts.append(f"responses {at_once:,} at a time")
    if choices.tensor_parallel > 1:
        parts.append(f"policy split over {choices.tensor_parallel} ranks in rollouts")
    elif workload.samplers and zero.stage == 3:
        parts.append(
            f"policy {'gathered' if choices.gather_for_rollout else 'sharded'} in rollouts"
        )
    if choices.merge_adapters:
        parts.append("LoRA merged in rollouts")
    if choices.keep_graphs:
        parts.append("CUDA graphs kept")
    phases = ", ".join(f"{name} {_gib(x)}" for name, x in bytes_by_phase(workload, choices).items())
    seconds = seconds_by_phase(workload, hardware, choices)
    times = ", ".join(f"{name} {x:,.{1 if x >= 1 else 2}f}" for name, x in seconds.items())
    lines = [
        f"Memory plan for {workload.ranks} x {hardware.total / GIB:.3g} GiB: {', '.join(parts)}.",
        f"Estimated GiB per GPU, of {_gib(hardware.usable)} usable: {phases}.",
        f"Estimated seconds for a step of the longest rows, on {hardware.rates.name}: {times}.",
    ]
    if offloaded := host_bytes(workload, with_whole_groups(workload, choices)):
        lines.append(f"Offloading takes {_gib(offloaded)} GiB of CPU memory for each GPU.")
    if (
        workload.samplers
        and choices.samples_sharded
        and workload.wants_exact
        and workload.ranks > 1
    ):
        lines.append(f"Sampling sharded is slow. With numerics.exact=false, {TENSOR} could help.")
    return lines


def missing_kernels(workload: Workload) -> str | None:
    """transformers' advice on the packages that these models need in order to run fast."""
    notes = " ".join(note for model in workload.models for note in model.activations.notes)
    packages = dict.fromkeys(re.findall(r"because `(\S+)` is", notes))
    missing = [name for name in packages if not any(metadata.distributions(name=name))]
    if not missing:
        return None
    return (
        "transformers runs some of this model's layers in plain PyTorch, which is much slower and "
        f"takes more memory. Its kernels for them come with: pip install {' '.join(missing)}"
    )


def is_hopeless(workload: Workload, hardware: Hardware, choices: Choices) -> bool:
    """Whether the job would run out even with the luckiest rows, and with no margin."""
    if not fits_host(workload, hardware, choices):
        return True
    short = replace(workload, longest_row=workload.certain_row)
    cache = min(choices.cache_bytes, short.in_groups(choices.tensor_parallel).cache_for(1))
    return peak(short, replace(choices, cache_bytes=cache)) > hardware.free


def shortage(workload: Workload, hardware: Hardware, choices: Choices) -> str:
    """Why the job does not fit, and what would."""
    phase, needed = max(bytes_by_phase(workload, choices).items(), key=lambda item: item[1])
    problem = (
        f"at ZeRO stage {choices.deepspeed.stage} it needs about {_gib(needed)} GiB on each GPU "
        f"in the {phase} phase, with rows of up to {workload.longest_row:,} tokens, and "
        f"{_gib(hardware.usable)} GiB are usable"
    )
    if not fits_host(workload, hardware, choices):
        offloaded = host_bytes(workload, choices)
        problem = (
            f"offloading needs {_gib(offloaded)} GiB of CPU memory for each GPU, "
            f"and {_gib(hardware.host_free or 0)} GiB are free"
        )
    verdict = "does not fit" if is_hopeless(workload, hardware, choices) else "may not fit"
    found = remedies(workload, hardware)
    remedy = f"It would fit with {'; or with '.join(found)}." if found else "Use larger GPUs."
    return (
        f"This job {verdict} {workload.ranks} x {hardware.total / GIB:.3g} GiB: {problem}. {remedy}"
    )


def remedies(workload: Workload, hardware: Hardware) -> list[str]:
    """Changes that each make the job fit, the least drastic first."""

    def would_fit(**changes: Any) -> bool:
        other = replace(workload, **changes)
        return fits(other, hardware, choose(other, hardware))

    def would_fit_if_rebuilt(config: Config, models: Sequence[ModelSize]) -> bool:
        sizes = [ModelSize(x.use, config, workload.dtype, workload.longest_row) for x in models]
        return would_fit(config=config, models=sizes)

    config, found, released = workload.config, [], []
    for setting, relaxed in _relaxations(config):
        released.append(setting)
        if would_fit(config=relaxed):
            found.append(" ".join(released))
            break
    if workload.trained and not (config.lora.rank or config.model.top_layers):
        with_lora = replace(config, lora=replace(config.lora, rank=_LORA_RANK))
        # Under LoRA, the policy's frozen weights serve as the reference model.
        if would_fit_if_rebuilt(
            with_lora, [x for x in workload.models if x.use.name != "reference"]
        ):
            found.append(f"lora.rank={_LORA_RANK}")
    if workload.trained and config.optimizer.kind != "adamw_8bit" and not config.lora.rank:
        in_8_bits = replace(config, optimizer=replace(config.optimizer, kind="adamw_8bit"))
        if would_fit_if_rebuilt(in_8_bits, workload.models):
            found.append("optimizer.kind=adamw_8bit")
    refuses_4_bits = config.deepspeed.stage == 3 or config.numerics.exact is True
    if config.lora.rank and not config.model.quantize and not refuses_4_bits:
        in_4_bits = replace(config, model=replace(config.model, quantize="nf4"))
        with suppress(RLHFError):  # some models can't be quantized
            if would_fit_if_rebuilt(in_4_bits, workload.models):
                found.append("model.quantize=nf4")
    row = workload.longest_row // 2
    while row >= TOKEN_BUDGETS[0] and not would_fit(longest_row=row):
        row //= 2
    if row >= TOKEN_BUDGETS[0]:
        found.append(f"rows of up to {row:,} tokens (see data.max_length)")
    gpus = 2 * workload.ranks
    while gpus <= _MOST_GPUS and not would_fit(ranks=gpus):
        gpus *= 2
    if gpus <= _MOST_GPUS:
        found.append(f"{gpus} GPUs")
    return found


def _relaxations(config: Config) -> Iterator[tuple[str, Config]]:
    """Leave the user's memory settings to the plan, one more each time."""
    if config.train.micro_batch_tokens is not None:
        config = replace(config, train=replace(config.train, micro_batch_tokens=None))
        yield "train.micro_batch_tokens=null", config
    if isinstance(config, SamplingConfig) and config.rollout.batch_size is not None:
        config = replace(config, rollout=replace(config.rollout, batch_size=None))
        yield "rollout.batch_size=null", config
    if isinstance(config, SamplingConfig) and config.rollout.gather is True:
        config = replace(config, rollout=replace(config.rollout, gather="auto"))
        yield "rollout.gather=auto", config
    if isinstance(config, SamplingConfig) and config.rollout.tensor_parallel is not None:
        config = replace(config, rollout=replace(config.rollout, tensor_parallel=None))
        yield f"{TENSOR}=null", config
    if config.deepspeed.sequence_parallel is not None:
        config = replace(config, deepspeed=replace(config.deepspeed, sequence_parallel=None))
        yield f"{SEQUENCE}=null", config
    if config.model.gradient_checkpointing is False:
        config = replace(config, model=replace(config.model, gradient_checkpointing=True))
        yield "model.gradient_checkpointing=true", config
    if config.model.offload_activations is False:
        config = replace(config, model=replace(config.model, offload_activations=None))
        yield "model.offload_activations=null", config
    if config.deepspeed != DeepSpeedConfig(auto=True):
        yield "deepspeed=auto", replace(config, deepspeed=DeepSpeedConfig(auto=True))


def _gib(size: int) -> str:
    return f"{size / GIB:.1f}" if size >= GIB else f"{size / GIB:.2g}"

"""The memory plan that a run would make, from the models' configs alone."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from rlhf.config.data import ASSUMED_TOKENS
from rlhf.config.rewards import source_name, term_configs
from rlhf.config.schema import (
    Config,
    DistillConfig,
    GRPOConfig,
    PPOConfig,
    PPOLagConfig,
    RewardConfig,
    RLConfig,
    SamplingConfig,
)
from rlhf.config.sections import DeepSpeedConfig
from rlhf.engine.memory import free_bytes
from rlhf.errors import RLHFError
from rlhf.inputs import token_limit
from rlhf.models.loading.source import Source, find_model
from rlhf.planning import advice
from rlhf.planning.choose import choose, choose_budgets
from rlhf.planning.estimate import peak
from rlhf.planning.hardware import GIB, Hardware, rates_of
from rlhf.planning.models import ModelUse
from rlhf.planning.plan import assess
from rlhf.planning.workload import Choices, Workload
from rlhf.precision.dtypes import DTYPES

DEFAULT_GIB = 80
COMPARED_TOKENS = 2048  # of a pass, in the comparison of the ZeRO stages
_GROUPS = {
    **{f"zero{stage}": DeepSpeedConfig(stage=stage) for stage in (0, 1, 2, 3)},
    "zero3_offload": DeepSpeedConfig(stage=3, offload_optimizer=True, offload_parameters=True),
}


def examine_memory(
    source: Source, config: Config, hardware: Hardware, needs_fp32_attention: bool
) -> dict[str, Any]:
    """The findings `plan` and `memory`. `needs_fp32_attention` is `auto`'s choice for `source`."""
    models = _Models(source, config)
    dtype = DTYPES.get(config.precision, torch.bfloat16)  # on a GPU, auto is always 16 bits
    row = _longest_row(source, config)
    images = 0
    if config.model.train_vision or config.data.image_args or config.data.columns.images:
        images = row // 2
        models.assumptions.append(f"A row is taken to have {images:,} tokens of images.")
    setting = config.numerics.fp32_attention
    uses = [replace(use, fp32_attention=setting is True) for use in models.uses]
    workload = Workload.of(config, uses, dtype, hardware.ranks, row, hardware.device, images)
    choices = choose(workload, hardware)
    if setting == "auto" and needs_fp32_attention:  # a run finds that out after its first plan
        uses = [replace(use, fp32_attention=use.source.path == source.path) for use in uses]
        workload = Workload.of(config, uses, dtype, hardware.ranks, row, hardware.device, images)
        choices = choose_budgets(workload, hardware, choices)
    plan = assess(workload, hardware, choices)
    lines = [*advice.summary(workload, hardware, plan), *models.assumptions]
    if note := advice.missing_kernels(workload):
        lines.append(note)
    lines.append("It fits." if plan.fits else advice.shortage(workload, hardware, plan))

    def gib_with(zero: DeepSpeedConfig) -> float:
        checkpointing, cache = bool(config.model.gradient_checkpointing), workload.cache_for(1)
        choices = Choices(zero, checkpointing, COMPARED_TOKENS, False, cache, False)
        return round(peak(workload, choices) / GIB, 1)

    return {
        "plan": plan.to_json() | {"summary": lines},
        "memory": {
            "trainer": config.trainer,
            "gpus": hardware.ranks,
            "gib_per_gpu": {name: gib_with(zero) for name, zero in _GROUPS.items()},
        },
    }


def planned_hardware(gpus: int | None, gib: float | None) -> Hardware:
    """`gpus` GPUs of `gib` each. None means this machine's, or else 1 and `DEFAULT_GIB`."""
    gpus = gpus or max(torch.cuda.device_count(), 1)
    if gib is not None or not torch.cuda.is_available():
        return Hardware.nominal(gpus, gib or DEFAULT_GIB)
    device = torch.device("cuda", 0)
    host_free = free_bytes(torch.device("cpu")) // min(gpus, torch.cuda.device_count())
    total = torch.cuda.mem_get_info(device)[1]
    return Hardware(gpus, total, free_bytes(device), host_free, device, rates_of(device))


def _longest_row(source: Source, config: Config) -> int:
    limit_of = partial(token_limit, source, default=ASSUMED_TOKENS)
    if not isinstance(config, SamplingConfig):
        limit = limit_of("data.max_length", config.data.max_length, 0)
        regresses = isinstance(config, RewardConfig) and config.loss.kind == "regression"
        return limit if config.trainer in ("sft", "kto") or regresses else 2 * limit
    new_tokens = config.rollout.new_tokens
    row = limit_of("data.max_length", config.data.max_length, new_tokens) + new_tokens
    if isinstance(config, RLConfig) and config.ptx.coef:
        return max(row, limit_of("ptx.max_length", config.ptx.max_length, 0))
    return row


class _Models:
    """The models that a trainer would load. A reward model may not have been trained yet."""

    def __init__(self, source: Source, config: Config) -> None:
        self._source, self._config = source, config
        self.uses: list[ModelUse] = []
        self.assumptions: list[str] = []
        if isinstance(config, RLConfig):
            self._add_rl(config)
        elif isinstance(config, DistillConfig):
            self._add_trained("policy", source, "language", samples=True)
            teacher = self._find("teacher.path", config.teacher.path)
            self.uses.append(ModelUse("teacher", teacher, "language"))
        elif isinstance(config, RewardConfig):
            self._add_trained(config.trainer, source, "score")
        else:
            self._add_trained("policy", source, "language")

    def _add_trained(self, name: str, source: Source, head: Any, **roles: bool) -> None:
        if roles.get("samples") and isinstance(self._config, SamplingConfig):
            roles["has_turns"] = self._config.env.is_interactive
        self.uses.append(ModelUse(name, source, head, optimizer=self._config.optimizer, **roles))

    def _add_rl(self, config: RLConfig) -> None:
        needs_reference = not isinstance(config, GRPOConfig) or config.kl.coef or config.kl.budget
        is_own = bool(needs_reference and (config.lora.rank or config.model.top_layers))
        self._add_trained("policy", self._source, "language", samples=True, is_own_reference=is_own)
        if needs_reference and not is_own:
            self.uses.append(ModelUse("reference", self._source, "language"))
        scorers: dict[str, list[Source]] = {}
        for name, signal in config.signals.items():
            is_scored = name == "reward" and config.env.has_environment  # else a model is assumed
            terms = term_configs(signal)
            paths = [x.model for x in terms if x.model or not (source_name(x) or is_scored)]
            scorers[name] = [self._find(f"{name}.model", path) for path in paths]
        watched = [spec.model for spec in config.reward.metrics if spec.model]
        scorers["metric"] = [self._find("reward.metrics", path) for path in watched]
        for name, sources in scorers.items():
            self.uses += [ModelUse(name, source, "score") for source in sources]
        if isinstance(config, PPOConfig) and not config.critic.shared:
            self._add_critic("critic", config.critic.init, "reward", scorers["reward"])
        if isinstance(config, PPOLagConfig):
            self._add_critic("cost_critic", config.cost_critic.init, "cost", scorers["cost"])

    def _add_critic(self, name: str, init: str, signal: str, scorers: list[Source]) -> None:
        source = self._source
        if init not in ("auto", "policy", signal):
            source = self._find(f"{name}.init", init)
        elif init != "policy" and scorers:
            # A run compares the tokenizers. Here the sizes of the vocabularies stand in for that.
            is_alike = scorers[0].is_causal and scorers[0].vocab_size >= source.vocab_size
            source = scorers[0] if is_alike or init == signal else source
        self._add_trained(name, source, "score")

    def _find(self, setting: str, path: str | None) -> Source:
        why = f"{setting} is not set."
        if path is not None:
            try:
                model = self._config.model
                revision = model.revision if path == model.path else None
                return find_model(setting, path, model.trust_remote_code, revision)
            except RLHFError as error:
                why = str(error)
        self.assumptions.append(f"{why} It is taken to have the shape of MODEL.")
        return replace(self._source, setting=setting)

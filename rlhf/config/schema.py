"""The config of each trainer, and ways to walk one."""

from collections.abc import Iterator
from dataclasses import Field, field, fields, is_dataclass
from typing import Annotated, Any, ClassVar, Literal

from rlhf.config.data import DataConfig
from rlhf.config.fields import OneOrMany, Size, Text, section
from rlhf.config.rewards import RewardsConfig
from rlhf.config.sections import (
    CheckpointConfig,
    CriticConfig,
    DeepSpeedConfig,
    EvalConfig,
    ExportConfig,
    KLConfig,
    ModelConfig,
    NumericsConfig,
    OptimizerConfig,
    PPOUpdateConfig,
    RolloutConfig,
    TrainConfig,
    WandbConfig,
)


@section
class Config:
    """What every trainer is set up with."""

    trainer: ClassVar[str]

    output_dir: Text | None = None
    """Where the run is written. Default: runs/TRAINER-TIME."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The dtype of the model's body: auto, fp32, bf16 or fp16. All else is fp32."""
    seed: Size = 0
    """Seeds the order of rows, new heads and sampling."""
    resume: Text | None = None
    """Continue from a checkpoint: auto (the newest in output_dir, if any) or a path."""
    logger: Annotated[list[Literal["wandb", "tensorboard"]], OneOrMany] = field(
        default_factory=list
    )
    """wandb, tensorboard or a list of both. Console and JSONL are always on."""
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    numerics: NumericsConfig = field(default_factory=NumericsConfig)
    deepspeed: DeepSpeedConfig = field(default_factory=DeepSpeedConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)


@section
class SFTConfig(Config):
    trainer: ClassVar[str] = "sft"


@section
class RewardConfig(Config):
    trainer: ClassVar[str] = "reward"


@section
class PPOConfig(Config):
    trainer: ClassVar[str] = "ppo"

    reward: RewardsConfig = field(default_factory=RewardsConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    kl: KLConfig = field(default_factory=KLConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    ppo: PPOUpdateConfig = field(default_factory=PPOUpdateConfig)


SCHEMAS: dict[str, type[Config]] = {
    schema.trainer: schema for schema in (SFTConfig, RewardConfig, PPOConfig)
}


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Every setting's dotted key, the section that holds it, and its field."""
    for item in fields(config):
        if is_dataclass(item.default_factory):
            yield from walk(getattr(config, item.name), f"{prefix}{item.name}.")
        else:
            yield prefix + item.name, config, item


def flatten(config: Config) -> dict[str, Any]:
    return {key: getattr(owner, item.name) for key, owner, item in walk(config)}

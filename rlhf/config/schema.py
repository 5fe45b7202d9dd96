"""The config of each trainer, and ways to walk one."""

from collections.abc import Iterator
from dataclasses import Field, field, fields, is_dataclass
from typing import Annotated, Any, ClassVar, Literal

from rlhf.config.data import DataConfig
from rlhf.config.fields import OneOrMany, Size, Text, section
from rlhf.config.rewards import RewardsConfig, SignalConfig
from rlhf.config.rl import (
    ClippedUpdateConfig,
    CostCriticConfig,
    CriticConfig,
    GroupConfig,
    KLConfig,
    LagrangeConfig,
    PPOUpdateConfig,
    PtxConfig,
    RolloutConfig,
)
from rlhf.config.sections import (
    CheckpointConfig,
    DeepSpeedConfig,
    EvalConfig,
    ExportConfig,
    LoRAConfig,
    ModelConfig,
    NumericsConfig,
    OptimizerConfig,
    TrainConfig,
    WandbConfig,
)
from rlhf.config.supervised import DPOLossConfig, NormalizerConfig, ScoreLossConfig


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
    lora: LoRAConfig = field(default_factory=LoRAConfig)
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

    loss: ScoreLossConfig = field(default_factory=ScoreLossConfig)
    normalizer: NormalizerConfig = field(default_factory=NormalizerConfig)


@section
class CostConfig(RewardConfig):
    trainer: ClassVar[str] = "cost"


@section
class DPOConfig(Config):
    trainer: ClassVar[str] = "dpo"

    dpo: DPOLossConfig = field(default_factory=DPOLossConfig)


@section
class RLConfig(Config):
    """What every trainer that samples is set up with."""

    reward: RewardsConfig = field(default_factory=RewardsConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    kl: KLConfig = field(default_factory=KLConfig)
    ptx: PtxConfig = field(default_factory=PtxConfig)
    ppo: ClippedUpdateConfig = field(default_factory=ClippedUpdateConfig)

    @property
    def samples(self) -> int:
        """Responses to each prompt."""
        return 1

    @property
    def signals(self) -> dict[str, SignalConfig]:
        """What responses are scored by, by the name of its section."""
        return {"reward": self.reward}


@section
class PPOConfig(RLConfig):
    trainer: ClassVar[str] = "ppo"

    ppo: PPOUpdateConfig = field(default_factory=PPOUpdateConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)


@section
class PPOLagConfig(PPOConfig):
    trainer: ClassVar[str] = "ppo_lag"

    cost: SignalConfig = field(default_factory=SignalConfig)
    cost_critic: CostCriticConfig = field(default_factory=CostCriticConfig)
    lagrange: LagrangeConfig = field(default_factory=LagrangeConfig)

    @property
    def signals(self) -> dict[str, SignalConfig]:
        return {"reward": self.reward, "cost": self.cost}


@section
class GRPOConfig(RLConfig):
    trainer: ClassVar[str] = "grpo"

    grpo: GroupConfig = field(default_factory=GroupConfig)

    @property
    def samples(self) -> int:
        return self.grpo.samples


SCHEMAS: dict[str, type[Config]] = {
    schema.trainer: schema
    for schema in (
        SFTConfig,
        RewardConfig,
        CostConfig,
        DPOConfig,
        PPOConfig,
        PPOLagConfig,
        GRPOConfig,
    )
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

"""The config of each method of training, with its registration, and ways to walk a config.

The built-in methods are registered here, and name their trainers as text. So settings can be
checked, and listed by `--help`, without the seconds that importing torch takes.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from rlhf.config.data import DataConfig
from rlhf.config.fields import OneOrMany, Size, Text, section
from rlhf.config.rewards import RewardsConfig, RewardTermConfig, SignalConfig
from rlhf.config.rl import (
    GSPO_CLIP,
    ClippedUpdateConfig,
    CostCriticConfig,
    CriticConfig,
    DivergenceConfig,
    EnvConfig,
    GroupConfig,
    KLConfig,
    LagrangeConfig,
    PPOUpdateConfig,
    PtxConfig,
    RolloutConfig,
    SampledEvalConfig,
    TeacherConfig,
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
from rlhf.config.supervised import DPOLossConfig, KTOLossConfig, NormalizerConfig, ScoreLossConfig

_C = TypeVar("_C", bound="type[Config]")

SCHEMAS: dict[str, "type[Config]"] = {}  # by the method's name


@dataclass(frozen=True)
class Method:
    """See `register`."""

    trainer: str | Callable[..., Any]
    data: str
    description: str


def register(
    name: str, trainer: str | Callable[..., Any], data: str, description: str
) -> Callable[[_C], _C]:
    """A decorator that makes a config class that of a method. This is its only registration.

    Args:
        name: As in `rlhf train NAME`. The method's defaults are in `conf/NAME.yaml`.
        trainer: A class that follows `rlhf.loop.Trainer`, or its place as "module:Class".
        data: What its rows are read as: a value of `rlhf.data.layouts.columns.Kind`.
        description: Completes "The method was ..." in the model card.
    """

    def add(schema: _C) -> _C:
        schema.trainer, schema.method = name, Method(trainer, data, description)
        SCHEMAS[name] = schema
        return schema

    return add


@section
class Config:
    """What every trainer is set up with."""

    trainer: ClassVar[str]  # the method's name
    method: ClassVar[Method]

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

    @property
    def data_kind(self) -> str:
        """What the rows are read as."""
        return self.method.data

    @property
    def implied_defaults(self) -> dict[str, Any]:
        """By key, the defaults that another setting's value changes, also if that is assigned."""
        return implied_by(flatten(self))

    @property
    def reward_terms(self) -> dict[str, RewardTermConfig]:
        """All that can name a reward, by its key, such as "cost" or "reward.mix[0]"."""
        return {}


@section
class ExtensibleConfig(Config):
    """Of a method whose trainer takes functions from a program."""

    from_python: dict[str, list[str]] | None = None
    """Written by a run: what its program passed. The config needs those functions again."""


@register(
    "sft", "rlhf.trainers.supervised.sft:SFT", data="sft", description="supervised fine-tuning"
)
@section
class SFTConfig(Config):
    """SFT has no settings of its own."""


@register(
    "reward",
    "rlhf.trainers.supervised.reward:RewardModelling",
    data="pairs",
    description="reward modelling",
)
@section
class RewardConfig(Config):
    loss: ScoreLossConfig = field(default_factory=ScoreLossConfig)
    normalizer: NormalizerConfig = field(default_factory=NormalizerConfig)

    @property
    def data_kind(self) -> str:
        return "regression" if self.loss.kind == "regression" else self.method.data


@register(
    "cost",
    "rlhf.trainers.supervised.reward:RewardModelling",
    data="safety",
    description="cost modelling (Dai et al., 2023)",
)
@section
class CostConfig(RewardConfig):
    """A cost model has the settings of a reward model."""


@register(
    "dpo",
    "rlhf.trainers.supervised.dpo:DPO",
    data="response pairs",
    description="direct preference optimization (DPO and its kin)",
)
@section
class DPOConfig(ExtensibleConfig):
    dpo: DPOLossConfig = field(default_factory=DPOLossConfig)

    @property
    def data_kind(self) -> str:
        has_no_margin = self.dpo.loss in ("sigmoid", "ipo", "orpo") and not self.from_python
        return self.method.data if has_no_margin else "response pairs with margins"


@register(
    "kto",
    "rlhf.trainers.supervised.kto:KTO",
    data="labelled responses",
    description="Kahneman-Tversky optimization (Ethayarajh et al., 2024)",
)
@section
class KTOConfig(Config):
    kto: KTOLossConfig = field(default_factory=KTOLossConfig)


@section
class RLConfig(ExtensibleConfig):
    """What every trainer that learns from rewards is set up with."""

    eval: SampledEvalConfig = field(default_factory=SampledEvalConfig)
    reward: RewardsConfig = field(default_factory=RewardsConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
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

    @property
    def reward_terms(self) -> dict[str, RewardTermConfig]:
        lists = {f"{name}.mix": signal.mix for name, signal in self.signals.items()}
        lists["reward.metrics"] = self.reward.metrics
        listed = {f"{key}[{i}]": x for key, terms in lists.items() for i, x in enumerate(terms)}
        return {**self.signals, **listed}

    @property
    def ratio_can_move(self) -> bool:
        """Whether the probability ratio in the policy's loss can be other than 1."""
        # With a cap, the lag is corrected by that weight, and not by the ratio.
        lags = self.rollout.may_lag and self.ppo.importance_cap is None
        return self.ppo.epochs * self.ppo.minibatches > 1 or lags


@register(
    "ppo", "rlhf.trainers.rl.ppo:PPO", data="prompts", description="PPO (Schulman et al., 2017)"
)
@section
class PPOConfig(RLConfig):
    ppo: PPOUpdateConfig = field(default_factory=PPOUpdateConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)


@register(
    "ppo_lag",
    "rlhf.trainers.rl.ppo_lag:PPOLag",
    data="prompts",
    description="PPO-Lagrangian (Dai et al., 2023)",
)
@section
class PPOLagConfig(PPOConfig):
    cost: SignalConfig = field(default_factory=SignalConfig)
    cost_critic: CostCriticConfig = field(default_factory=CostCriticConfig)
    lagrange: LagrangeConfig = field(default_factory=LagrangeConfig)

    @property
    def signals(self) -> dict[str, SignalConfig]:
        return {"reward": self.reward, "cost": self.cost}


@register(
    "grpo",
    "rlhf.trainers.rl.grpo:GRPO",
    data="prompts",
    description="policy optimization without a critic (GRPO and its kin)",
)
@section
class GRPOConfig(RLConfig):
    grpo: GroupConfig = field(default_factory=GroupConfig)

    @property
    def samples(self) -> int:
        return self.grpo.samples


@register(
    "distill",
    "rlhf.trainers.rl.distill:Distillation",
    data="prompts",
    description="on-policy distillation (Agarwal et al., 2024)",
)
@section
class DistillConfig(Config):
    # These two are no settings here. A prompt gets one response, of one turn.
    env: ClassVar[EnvConfig] = EnvConfig()
    samples: ClassVar[int] = 1

    eval: SampledEvalConfig = field(default_factory=SampledEvalConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    distill: DivergenceConfig = field(default_factory=DivergenceConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)


SamplingConfig = RLConfig | DistillConfig  # of the methods that train on the policy's own samples


def eval_temperature(config: SamplingConfig) -> float:
    """`eval.temperature`, or its default."""
    own = config.eval.temperature
    return config.rollout.temperature if own is None else own


def implied_by(values: Mapping[str, Any]) -> dict[str, Any]:
    """The `implied_defaults` of a config whose settings have these values."""
    defaults: dict[str, Any] = {}
    if values.get("ppo.loss") == "gspo":
        defaults |= {"ppo.clip": GSPO_CLIP, "ppo.average": "sequence"}
    # Clipping against older weights would silence the very tokens that are being learned.
    if values.get("rollout.partial"):
        defaults["ppo.importance_cap"] = 2.0
    if values.get("env.agent") or "agent" in (values.get("from_python") or {}):
        defaults["env.max_turns"] = 100
    return {key: x for key, x in defaults.items() if key in values}


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Every setting's dotted key, the section that holds it, and its field."""
    for item in fields(config):
        if is_dataclass(item.default_factory):
            yield from walk(getattr(config, item.name), f"{prefix}{item.name}.")
        else:
            yield prefix + item.name, config, item


def flatten(config: Config) -> dict[str, Any]:
    return {key: getattr(owner, item.name) for key, owner, item in walk(config)}

"""Rules that span several settings. One that would have no effect is refused, not ignored."""

from rlhf.config.schema import Config, PPOConfig, flatten
from rlhf.errors import RLHFError

DEMO_PREFIX = "demo:"

_NO_DEMO = "The demo's values apply only when no model, data or reward is given."
_REQUIRED = {
    "model.path": "a hub id or a folder",
    "data.train": "a file, a folder or a hub id",
}


def check(config: Config) -> None:
    values = flatten(config)
    missing = [f"{key} ({what})" for key, what in _REQUIRED.items() if values[key] is None]
    if missing:
        raise RLHFError(f"Set {' and '.join(missing)}. {_NO_DEMO}")
    if config.train.steps is not None and config.train.epochs is not None:
        raise RLHFError("Set train.steps or train.epochs, not both.")
    if config.optimizer.warmup >= 1 and config.optimizer.warmup % 1:
        raise RLHFError("optimizer.warmup must be a share below 1 or a whole number of steps.")
    if isinstance(config, PPOConfig):
        _check_ppo(config)

    defaults = flatten(type(config)())
    for prefixes, holds, needs in _conditions(config):
        for key, value in values.items():
            if not holds and key.startswith(prefixes) and value != defaults[key]:
                raise RLHFError(f"{key} has no effect without {needs}.")


def check_reward(config: PPOConfig, given: object) -> None:
    """`given` is the reward that a program passed to the trainer, if any."""
    configured = config.reward.model or config.reward.fn
    if given is None and not configured:
        raise RLHFError(
            "Set reward.model (a hub id or a folder) or reward.fn (path/to/file.py:name). "
            + _NO_DEMO
        )
    if given is not None and not callable(given):
        raise RLHFError(f"reward= takes a function or a RewardModel, not {type(given).__name__}.")
    if given is not None and str(config.data.train).startswith(DEMO_PREFIX) and configured:
        raise RLHFError(f"Set model.path and data.train. {_NO_DEMO}")
    if given is not None and configured:
        raise RLHFError(f"There are two rewards: the config's {configured}, and reward=. Keep one.")


def _check_ppo(config: PPOConfig) -> None:
    if config.reward.model and config.reward.fn:
        raise RLHFError("Set reward.model or reward.fn, not both.")
    if config.ppo.minibatches > config.train.batch_size:
        raise RLHFError(
            f"ppo.minibatches={config.ppo.minibatches} is more than the "
            f"train.batch_size={config.train.batch_size} responses of a step."
        )


def _conditions(config: Config) -> list[tuple[tuple[str, ...], bool, str]]:
    """Keys by prefix, whether they take effect, and what they need in order to."""
    stage = config.deepspeed.stage
    sharding = ("offload_parameters", "persistence", "prefetch", "max_")
    conditions: list[tuple[tuple[str, ...], bool, str]] = [
        (("wandb.",), "wandb" in config.logger, "logger=wandb"),
        (("eval.",), config.data.eval is not None, "data.eval"),
        (("optimizer.min_lr",), config.optimizer.schedule != "constant", "a decaying schedule"),
        (("numerics.initial_loss",), config.precision in ("auto", "fp16"), "precision=fp16"),
        (("deepspeed.offload_optimizer", "deepspeed.bucket"), stage > 0, "ZeRO stage 1, 2 or 3"),
        (tuple(f"deepspeed.{name}" for name in sharding), stage == 3, "deepspeed=zero3"),
    ]
    if isinstance(config, PPOConfig):
        conditions += [
            (("reward.label",), config.reward.model is not None, "reward.model"),
            (("rollout.gather",), stage == 3, "deepspeed=zero3"),
            (("kl.horizon",), config.kl.target is not None, "kl.target"),
            (("kl.target", "kl.estimator"), config.kl.coef > 0, "a kl.coef above 0"),
        ]
    return conditions

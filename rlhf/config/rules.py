"""Rules that span several settings. One that would have no effect is refused, not ignored."""

import re
from dataclasses import asdict
from urllib.parse import urlsplit

from rlhf.config.data import as_list
from rlhf.config.rewards import RewardSpec, environment_variable, single, source_name
from rlhf.config.schema import Config, PPOConfig, flatten
from rlhf.errors import RLHFError

DEMO_PREFIX = "demo:"

_NO_DEMO = "The demo's values apply only when no model, data or reward is given."
_SECRET = re.compile(r"(?i)api_?key|secret|password|^(auth_|access_|api_|hf_)?token$")
# The keys of a reward that only some kinds of reward use.
_REWARD_KEYS = {
    "label": ("model",),
    "args": ("fn",),
    "workers": ("fn",),
    "timeout": ("fn", "url"),
    "batch_size": ("url",),
    "retries": ("url",),
    "token_env": ("url",),
}


def check(config: Config) -> None:
    """All that can be told from the config alone."""
    if config.train.steps is not None and config.train.epochs is not None:
        raise RLHFError("Set train.steps or train.epochs, not both.")
    if config.data.eval is not None and config.data.eval_share is not None:
        raise RLHFError("Set data.eval or data.eval_share, not both.")
    if config.optimizer.warmup >= 1 and config.optimizer.warmup % 1:
        raise RLHFError("optimizer.warmup must be a share below 1 or a whole number of steps.")
    if config.resume == "auto" and config.output_dir is None:
        raise RLHFError("resume=auto needs output_dir, the folder to look in.")
    if config.checkpoint.best and not re.fullmatch(r"(min|max):.+", config.checkpoint.best):
        raise RLHFError("checkpoint.best needs a direction: min:eval/loss or max:eval/reward.")
    if isinstance(config, PPOConfig):
        _check_ppo(config)

    values, defaults = flatten(config), flatten(type(config)())
    for prefixes, holds, needs in _conditions(config):
        for key, value in values.items():
            if not holds and key.startswith(prefixes) and value != defaults[key]:
                raise RLHFError(f"{key} has no effect without {needs}.")


def check_inputs(
    config: Config,
    train_data: object = None,
    eval_data: object = None,
    reward: object = None,
    metrics: object = None,
    needs_reward: bool = True,
) -> None:
    """That the run has its model, data and reward, each from the config or from the program."""
    is_demo = any(source.path.startswith(DEMO_PREFIX) for source in as_list(config.data.train))
    if is_demo and any(given is not None for given in (train_data, eval_data, reward)):
        raise RLHFError(f"Set model.path and data.train. {_NO_DEMO}")
    held_out = config.data.eval or config.data.eval_share
    inputs: list[tuple[str, object, object]] = [
        ("model.path (a hub id or a folder)", config.model.path, None),
        ("data.train (a file, a folder or a hub id)", config.data.train, train_data),
        ("data.eval", held_out, eval_data),
    ]
    if isinstance(config, PPOConfig) and needs_reward:
        configured = source_name(config.reward) or config.reward.mix or None
        inputs.append(("reward.model or reward.fn (path/to/file.py:name)", configured, reward))
    missing = [key for key, *ways in inputs if all(way is None for way in ways)]
    if missing := [key for key in missing if key != "data.eval"]:
        raise RLHFError(f"Set {', and '.join(missing)}. {_NO_DEMO}")
    for key, *ways in inputs:
        if all(way is not None for way in ways):
            raise RLHFError(f"{key.split(' (')[0]} is set, and is also an argument. Keep one.")
    wants_eval = {
        "eval.every": config.eval.every,
        "checkpoint.best": ":eval/" in (config.checkpoint.best or ""),
        "reward.metrics": isinstance(config, PPOConfig) and (config.reward.metrics or metrics),
    }
    for key, is_set in wants_eval.items():
        if is_set and held_out is None and eval_data is None:
            raise RLHFError(f"{key} has no effect without data.eval or data.eval_share.")


def _check_ppo(config: PPOConfig) -> None:
    if config.ppo.minibatches > config.train.batch_size:
        raise RLHFError(
            f"ppo.minibatches={config.ppo.minibatches} is more than the "
            f"train.batch_size={config.train.batch_size} responses of a step."
        )
    if not config.data.truncate_response:
        raise RLHFError("data.truncate_response has no effect in RL: see rollout.max_new_tokens.")
    reward = config.reward
    if reward.mix and single(reward) != RewardSpec():
        raise RLHFError("With reward.mix, each reward's keys go into its own entry of the list.")
    _check_reward("reward", single(reward))
    for key, specs in (("reward.mix", reward.mix), ("reward.metrics", reward.metrics)):
        for index, spec in enumerate(specs):
            if not source_name(spec):
                raise RLHFError(f"{key}[{index}] needs a model, a fn or a url.")
            _check_reward(f"{key}[{index}]", spec)


def _check_reward(key: str, spec: RewardSpec) -> None:
    values, defaults = asdict(spec), asdict(RewardSpec())
    kinds = [kind for kind in ("model", "fn", "url") if values[kind]]
    if len(kinds) > 1:
        raise RLHFError(f"Set {key}.{kinds[0]} or {key}.{kinds[1]}. To use both, see reward.mix.")
    kind = kinds[0] if kinds else "fn"  # a program may pass the function itself
    for name, users in _REWARD_KEYS.items():
        if kind not in users and values[name] != defaults[name]:
            raise RLHFError(f"{key}.{name} has no effect without {key}.{users[0]}.")
    for name, value in spec.args.items():
        if _SECRET.search(name) and isinstance(value, str) and not environment_variable(value):
            raise RLHFError(
                f"{key}.args.{name} looks like a secret, which would be saved with the config. Put "
                "it into an environment variable, and write '${oc.env:NAME}'."
            )
    if spec.url:
        # The message leaves the URL out, since it may hold the very secret.
        if not re.match(r"https?://[^/\[]|https?://\[[0-9a-fA-F:]+\]", spec.url):
            raise RLHFError(f"{key}.url must start with http:// or https:// and a host.")
        parts = urlsplit(spec.url)
        if "@" in parts.netloc or re.search(r"(?i)key|token|secret|password", parts.query):
            raise RLHFError(
                f"{key}.url holds a credential, which would be saved with the config. Put it into "
                f"an environment variable, and name that in {key}.token_env."
            )


def _conditions(config: Config) -> list[tuple[tuple[str, ...], bool, str]]:
    """Keys by prefix, whether they take effect, and what they need in order to."""
    stage, saves = config.deepspeed.stage, bool(config.checkpoint.every)
    sharding = ("offload_parameters", "persistence", "prefetch", "max_")
    conditions: list[tuple[tuple[str, ...], bool, str]] = [
        (("wandb.",), "wandb" in config.logger, "logger=wandb"),
        (("checkpoint.keep", "checkpoint.export"), saves, "checkpoint.every"),
        (("checkpoint.best",), config.checkpoint.keep is not None, "checkpoint.keep"),
        (("optimizer.min_lr",), config.optimizer.schedule != "constant", "a decaying schedule"),
        (("numerics.initial_loss",), config.precision in ("auto", "fp16"), "precision=fp16"),
        (("deepspeed.offload_optimizer", "deepspeed.bucket"), stage > 0, "ZeRO stage 1, 2 or 3"),
        (tuple(f"deepspeed.{name}" for name in sharding), stage == 3, "deepspeed=zero3"),
    ]
    if isinstance(config, PPOConfig):
        conditions += [
            (("rollout.gather",), stage == 3, "deepspeed=zero3"),
            (("kl.horizon",), config.kl.target is not None, "kl.target"),
            (("kl.target", "kl.estimator"), config.kl.coef > 0, "a kl.coef above 0"),
        ]
    return conditions

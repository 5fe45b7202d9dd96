"""Checks that involve several settings. A setting that would have no effect is refused."""

import math
import re
from collections.abc import Collection
from urllib.parse import parse_qsl, urlsplit

from rlhf.config.rewards import RewardTermConfig, own_term
from rlhf.config.schema import (
    Config,
    DistillConfig,
    GRPOConfig,
    KTOConfig,
    PPOConfig,
    PPOLagConfig,
    RewardConfig,
    RLConfig,
    SamplingConfig,
    flatten,
)
from rlhf.config.secrets import without_references
from rlhf.errors import RLHFError

# Only one setting of each pair may be set.
EXCLUSIVE = (
    ("train.steps", "train.epochs"),
    ("eval.every", "eval.epochs"),
    ("data.eval", "data.eval_share"),
    ("lora.rank", "model.top_layers"),
)

# An argument of such a name must be an environment reference. `secrets.py` hides less certain ones.
_SECRET = re.compile(r"(?i)api_?key|secret|password|^(auth_|access_|api_|hf_)?token$")
# The keys of a reward that only some kinds of reward use.
_REWARD_KEYS = {
    "label": ("model",),
    "normalize": ("model",),
    "pair": ("model",),
    "args": ("fn",),
    "ground_truth": ("fn",),
    "workers": ("fn",),
    "timeout": ("fn", "url"),
    "batch_size": ("url",),
    "retries": ("url",),
    "token_env": ("url",),
}


def check(config: Config) -> None:
    """Raise RLHFError for any mistake that shows in the config alone, without models or data."""
    values, defaults = flatten(config), flatten(type(config)())
    for one, other in EXCLUSIVE:
        if values[one] is not None and values[other] is not None:
            raise RLHFError(f"Set {one} or {other}, not both.")
    for key, warmup in values.items():
        if key.endswith("optimizer.warmup") and (warmup or 0) >= 1 and warmup % 1:
            raise RLHFError(f"{key} must be a share below 1 or a whole number of steps.")
    if config.resume == "auto" and config.output_dir is None:
        raise RLHFError("resume=auto needs output_dir, the folder to look in.")
    if config.checkpoint.best and not re.fullmatch(r"(min|max):.+", config.checkpoint.best):
        raise RLHFError("checkpoint.best needs a direction: min:eval/loss or max:eval/reward.")
    if config.trainer == "cost" and values["loss.kind"] == "regression":
        raise RLHFError("A cost model learns from pairs. For regression, train a reward model.")
    if config.model.train_vision and (config.lora.rank or config.model.top_layers):
        raise RLHFError(
            "model.train_vision trains the whole model. Leave out lora.rank and model.top_layers."
        )
    if config.model.quantize and config.deepspeed.stage == 3:
        raise RLHFError("ZeRO stage 3 can't shard the weights of model.quantize. Use stage 2.")
    if config.model.quantize and config.numerics.exact is True:
        raise RLHFError("numerics.exact has no kernels for the weights of model.quantize.")
    if config.optimizer.kind == "muon" and config.deepspeed.stage == 3:
        raise RLHFError(
            "optimizer.kind=muon needs whole matrices, and ZeRO stage 3 shards each. Use stage 2."
        )
    if config.optimizer.kind == "muon" and config.deepspeed.offload_optimizer:
        raise RLHFError(
            "optimizer.kind=muon multiplies large matrices in its step, which is too slow for "
            "deepspeed.offload_optimizer. Use optimizer.kind=adamw."
        )
    if config.model.offload_activations and config.model.gradient_checkpointing is False:
        raise RLHFError("model.offload_activations needs model.gradient_checkpointing.")
    _check_parallelism(config)
    only_samples = isinstance(config, SamplingConfig) and not values.get("ptx.coef")
    if only_samples and not config.data.truncate_response:
        method = "RL" if isinstance(config, RLConfig) else "distillation"
        raise RLHFError(
            f"data.truncate_response has no effect in {method}: see rollout.max_new_tokens."
        )
    if isinstance(config, RLConfig):
        _check_rl(config)
    if isinstance(config, DistillConfig):
        _check_distillation(config)
    if isinstance(config, KTOConfig) and config.train.batch_size == 1:
        raise RLHFError("KTO gives each prompt another row's response: raise train.batch_size.")
    implied = config.implied_defaults
    for prefixes, holds, needs in _conditions(config):
        for key, value in values.items():
            is_off = value is False and defaults[key] is None  # as good as the default
            is_default = value in (defaults[key], implied.get(key, defaults[key]))
            if not holds and key.startswith(prefixes) and not is_default and not is_off:
                raise RLHFError(f"{key} has no effect without {needs}.")


def check_advantage(config: GRPOConfig) -> None:
    """For a run whose program passes no function in place of `grpo.advantage`."""
    advantage, reward = config.grpo.advantage, config.reward
    if config.samples == 1 and advantage in ("grpo", "dr_grpo", "rloo"):
        raise RLHFError(f"{advantage} compares a prompt's responses: raise grpo.samples.")
    is_scaled = reward.scale != type(config)().reward.scale
    if advantage == "grpo" and is_scaled and not reward.unfinished_penalty:
        raise RLHFError(
            "reward.scale has no effect without an advantage that keeps the rewards' scale."
        )


def refuse_idle_reward_keys(key: str, spec: RewardTermConfig, kinds: Collection[str]) -> None:
    """`kinds` are those of the rewards that `spec` is for: "model", "fn" or "url"."""
    plain = RewardTermConfig()
    for name, users in _REWARD_KEYS.items():
        is_set = getattr(spec, name) != getattr(plain, name)
        if is_set and not any(kind in users for kind in kinds):
            raise RLHFError(f"{key}.{name} has no effect without {key}.{users[0]}.")


def _check_parallelism(config: Config) -> None:
    if (config.deepspeed.sequence_parallel or 1) > 1 and not config.model.fast_paths:
        raise RLHFError("deepspeed.sequence_parallel needs the packed rows of model.fast_paths.")
    if not isinstance(config, SamplingConfig) or (config.rollout.tensor_parallel or 1) == 1:
        return
    conflicts = {
        "numerics.exact=true: the ranks' partial sums round otherwise than a training pass does": (
            config.numerics.exact is True
        ),
        "model.quantize, whose 4-bit weights can't be split": config.model.quantize,
        "model.fast_paths=false, since it needs the paged cache": not config.model.fast_paths,
        "rollout.gather, which chooses between two other ways": config.rollout.gather != "auto",
    }
    if conflict := next((text for text, holds in conflicts.items() if holds), None):
        raise RLHFError(f"rollout.tensor_parallel can't be used with {conflict}.")


def _check_rl(config: RLConfig) -> None:
    responses = config.train.batch_size * config.samples
    if config.ppo.minibatches > responses:
        raise RLHFError(
            f"ppo.minibatches={config.ppo.minibatches} is more than the {responses} responses "
            "of a step: see train.batch_size."
        )
    if config.ppo.loss == "cispo" and config.ppo.clip != type(config.ppo)().clip:
        raise RLHFError(
            "ppo.clip has no effect with ppo.loss=cispo, which only caps the ratio from above, at "
            "1 + ppo.clip_high."
        )
    if isinstance(config, GRPOConfig) and config.samples == 1 and config.grpo.drop_flat_groups:
        raise RLHFError("grpo.drop_flat_groups would drop every group: raise grpo.samples.")
    if (config.env.max_turn_tokens or 0) > (config.rollout.max_new_tokens or math.inf):
        raise RLHFError(
            f"env.max_turn_tokens={config.env.max_turn_tokens} has no effect, since "
            f"rollout.max_new_tokens={config.rollout.max_new_tokens} bounds all turns together."
        )
    lagrange = config.lagrange if isinstance(config, PPOLagConfig) else None
    if lagrange and lagrange.init > (lagrange.max or math.inf):
        raise RLHFError("lagrange.init is above lagrange.max.")
    for name, signal in config.signals.items():
        if signal.mix and own_term(signal) != RewardTermConfig():
            raise RLHFError(f"With {name}.mix, each one's keys go into its own entry of the list.")
    for key, term in config.reward_terms.items():
        _check_reward(key, term)
    if any(spec.weight != 1 for spec in config.reward.metrics):
        raise RLHFError("A weight has no effect in reward.metrics, which are only logged.")


def _check_distillation(config: DistillConfig) -> None:
    if config.rollout.ahead:
        raise RLHFError("rollout.ahead has no effect in distillation, which waits for no reward.")
    if config.numerics.exact is True:
        raise RLHFError(
            "numerics.exact has no effect in distillation, whose loss doesn't use the sampler's "
            "log-probs."
        )


def _check_reward(key: str, spec: RewardTermConfig) -> None:
    kinds = [kind for kind in ("model", "fn", "url") if getattr(spec, kind)]
    if not kinds and key.endswith("]"):
        raise RLHFError(f"{key} needs a model, a fn or a url.")
    if len(kinds) > 1:
        raise RLHFError(f"Set {key}.{kinds[0]} or {key}.{kinds[1]}. To use both, see reward.mix.")
    refuse_idle_reward_keys(key, spec, kinds or ("model", "fn"))  # a program may pass either
    for name, value in spec.args.items():
        if _SECRET.search(name) and isinstance(value, str) and value == without_references(value):
            raise RLHFError(
                f"{key}.args.{name} looks like a secret, which would be saved with the config. Put "
                "it into an environment variable, and write '${oc.env:NAME}'."
            )
    if spec.url and not spec.url.startswith("${"):
        _check_url(key, spec.url)


def _check_url(key: str, url: str) -> None:
    """The messages leave the URL out, since it may hold a secret."""
    if not re.match(r"https?://[^/\[]|https?://\[[0-9a-fA-F:]+\]", url):
        raise RLHFError(f"{key}.url must start with http:// or https:// and a host.")
    typed = urlsplit(without_references(url))
    has_login = typed.password or (typed.username and typed.password is None)
    has_key = any(re.search(r"(?i)key|token|secret|password", x) for x, _ in parse_qsl(typed.query))
    if has_login or has_key:
        raise RLHFError(
            f"{key}.url holds a credential, which would be saved with the config. Put it into an "
            f"environment variable. Then name that in {key}.token_env, or write ${{oc.env:NAME}}."
        )


def _conditions(config: Config) -> list[tuple[tuple[str, ...], bool, str]]:
    """Each entry has the prefixes of some keys, whether those take effect, and what they need."""
    stage, saves = config.deepspeed.stage, bool(config.checkpoint.every)
    sharding = ("offload_parameters", "persistence", "prefetch", "max_")
    # A critic with a schedule of its own still takes the policy's min_lr_ratio.
    schedules = [x for key, x in flatten(config).items() if key.endswith("optimizer.schedule")]
    decays = any(schedule not in (None, "constant") for schedule in schedules)
    conditions: list[tuple[tuple[str, ...], bool, str]] = [
        (("wandb.",), "wandb" in config.logger, "logger=wandb"),
        (("checkpoint.keep", "checkpoint.export"), saves, "checkpoint.every"),
        (("checkpoint.best",), config.checkpoint.keep is not None, "checkpoint.keep"),
        (("optimizer.min_lr",), decays, "a decaying schedule"),
        (("numerics.initial_loss",), config.precision in ("auto", "fp16"), "precision=fp16"),
        (("deepspeed.offload_optimizer", "deepspeed.bucket"), stage > 0, "ZeRO stage 1, 2 or 3"),
        (tuple(f"deepspeed.{name}" for name in sharding), stage == 3, "deepspeed=zero3"),
        (("deepspeed.auto",), stage >= 2, "ZeRO stage 2 or 3"),
        (("lora.", "model.quantize"), config.lora.rank is not None, "lora.rank"),
        (("export.private",), config.export.push is not None, "export.push"),
    ]
    if isinstance(config, RewardConfig):
        tracked = config.normalizer.kind
        conditions += [
            (("normalizer.",), tracked is not None, "normalizer.kind"),
            (("normalizer.momentum",), tracked != "running", "normalizer.kind=moving_average"),
            (("loss.margin",), config.loss.kind != "regression", "a loss that ranks pairs"),
        ]
    if isinstance(config, SamplingConfig):
        conditions.append((("rollout.gather",), stage == 3, "deepspeed=zero3"))
    if isinstance(config, DistillConfig):
        is_mixture = config.distill.divergence == "jsd"
        conditions.append((("distill.beta",), is_mixture, "distill.divergence=jsd"))
    if isinstance(config, RLConfig):
        several_updates = config.ppo.epochs * config.ppo.minibatches > 1
        conditions += [
            (("ppo.clip",), config.ratio_can_move, "ppo.epochs or ppo.minibatches above 1"),
            (("ppo.value_clip",), several_updates, "ppo.epochs or ppo.minibatches above 1"),
            (
                ("ppo.importance_level", "ppo.importance_mode"),
                config.ppo.importance_cap is not None,
                "ppo.importance_cap",
            ),
            (("kl.horizon",), config.kl.target is not None, "kl.target"),
            (("kl.target", "kl.estimator"), config.kl.coef > 0, "a kl.coef above 0"),
            (("ptx.",), config.ptx.coef > 0, "a ptx.coef above 0"),
            (("ptx.",), config.ptx.data is not None, "ptx.data"),
        ]
    if isinstance(config, PPOConfig):
        own = ("critic.init", "critic.optimizer")
        conditions.append(
            (own, not config.critic.shared, "a model of its own: critic.shared=false")
        )
    if isinstance(config, GRPOConfig):
        conditions.append((("grpo.max_",), config.grpo.drop_flat_groups, "grpo.drop_flat_groups"))
    return conditions

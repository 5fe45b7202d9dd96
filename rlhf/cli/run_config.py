"""What `eval` and `generate` take from a run's `--config`. The command line wins over it."""

from argparse import Namespace
from collections.abc import Container, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from rlhf.config.completeness import tools_as_settings
from rlhf.config.data import list_sources
from rlhf.config.load import read_of_any_trainer
from rlhf.config.overrides import key_of
from rlhf.config.rewards import RewardTermConfig
from rlhf.config.schema import Config, RLConfig, SamplingConfig
from rlhf.config.secrets import escape
from rlhf.data.layouts.prompt_template import only_column
from rlhf.errors import RLHFError

REWARD_KEYS = ("reward.model", "reward.fn", "reward.url", "reward.mix")  # those that name one
# The settings that are taken, by prefix.
_ALWAYS = (
    *("seed", "model.tokenizer", "model.trust_remote_code", "data.template", "data.system", "env."),
    *("rollout.max_new_tokens", "rollout.temperature", "rollout.top_", "rollout.stop_"),
    *("rollout.keep_special_tokens", "data.image_args"),
)
_OF_FILES = (
    *("data.columns", "data.prompt_template", "data.winners", "data.ignore_columns"),
    "data.skip_bad_rows",
)
_OF_PROMPTS = ("data.max_length", "data.truncate_prompt")  # other runs limit whole rows with these
REWARDS = (*(f"reward.{name}" for name in RewardTermConfig.__annotations__), "reward.mix")


class FromRun(NamedTuple):
    settings: dict[str, Any]  # by section, as in a file
    split_by: Config | None = None  # the run's config, if the rows are its `data.eval_share`


NO_RUN = FromRun({})


def take_from_run(options: Namespace, settings: Sequence[str], is_eval: bool) -> FromRun:
    """`options` and the key=value `settings` are those of the command line."""
    if options.config is None:
        return NO_RUN
    run = read_of_any_trainer(options.config)
    typed = {key_of(text): text.partition("=")[2] for text in settings}
    has_prompts = not is_eval and bool(options.prompt)  # which have no columns for a reward to read
    needs_rows = not (options.data or has_prompts)
    needs_rewards = not (options.reward or typed.keys() & REWARD_KEYS or has_prompts)
    if missing := _missing(run, typed, needs_rows, needs_rewards and is_eval):
        raise RLHFError(f"{options.config} doesn't have all that is needed. {' '.join(missing)}")

    taken = [*_ALWAYS, *(_OF_PROMPTS if isinstance(run, SamplingConfig) else ())]
    if not has_prompts:
        taken += _OF_FILES
    elif only_column(run.data.prompt_template):
        taken.append("data.prompt_template")
    if needs_rewards:
        taken += [*REWARDS, "reward.metrics"] if is_eval else REWARDS
    if is_eval:
        taken.append("eval.temperature")
    if needs_rows:
        taken.append("data.eval=")
    values = _with_prefixes(asdict(run), tuple(taken))
    if isinstance(run, RLConfig) and "agent" in (run.from_python or {}):
        del values["env"]["agent"]  # naming it now doesn't make the run's limits defaults
    limit = typed.get("rollout.max_new_tokens", "")
    if isinstance(run, RLConfig) and limit.isdecimal() and run.env.max_turn_tokens:
        values["env"]["max_turn_tokens"] = min(run.env.max_turn_tokens, int(limit)) or None
    if not (needs_rows and run.data.eval_share):
        return FromRun(escape(values))
    sources = [replace(source, proportion=1) for source in list_sources(run.data.train)]
    values["data"]["train"] = list(map(asdict, sources))
    return FromRun(escape(values), run)


def _missing(
    run: Config, typed: Container[str], needs_rows: bool, needs_rewards: bool
) -> list[str]:
    """A sentence for each thing that the command line has to give."""
    passed = (run.from_python if isinstance(run, RLConfig) else None) or {}
    missing = [
        f"Its program passed {key} as Python code: add {key}={value}, or {key}=null for none."
        for key, value in tools_as_settings(passed).items()
        if key not in typed
    ]
    if needs_rewards and "reward" in passed:
        flags = " ".join(f"--reward FILE.py:{name}" for name in passed["reward"])
        missing.append(f"Its program passed the reward: add {flags}, or reward.fn=null for none.")
    if needs_rows and not (run.data.eval or (run.data.eval_share and run.data.train)):
        missing.append("It names no held-out rows: add --data.")
    return missing


def _with_prefixes(values: dict[str, Any], prefixes: tuple[str, ...]) -> dict[str, Any]:
    """The settings for which "key=" starts with one of `prefixes`."""
    return {
        name: {key: x for key, x in section.items() if f"{name}.{key}=".startswith(prefixes)}
        if isinstance(section, dict)
        else section
        for name, section in values.items()
        if any(prefix.partition(".")[0] == name for prefix in prefixes)
    }

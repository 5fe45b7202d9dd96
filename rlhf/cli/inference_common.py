"""What `eval`, `generate` and `score` share: their settings, their set-up and their output."""

import argparse
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf.checkpoint.files import writing
from rlhf.cli.run_config import NO_RUN, REWARD_KEYS, FromRun
from rlhf.config import rules
from rlhf.config.completeness import ANSWERING, check_env
from rlhf.config.load import load_config
from rlhf.config.overrides import key_of, nearest_key
from rlhf.config.rewards import RewardTermConfig, source_name
from rlhf.config.rl import EnvConfig, RolloutConfig
from rlhf.config.schema import PPOConfig, RLConfig, flatten
from rlhf.errors import RLHFError

if TYPE_CHECKING:
    from rlhf.inference.job import InferenceJob
    from rlhf.job import Job

# The settings of `rlhf train ppo` that these commands honour, by prefix.
RUNNING = (
    *("precision", "deepspeed", "model.trust_remote_code", "model.fast_paths", "numerics.tf32"),
    *("numerics.fp32_", "train.micro_batch", "train.timeout", "train.check_memory"),
    *("data.columns", "data.prompt_template", "data.skip_bad_rows", "data.system"),
    *("data.winners", "data.ignore_columns"),
)
SAMPLING = (
    *(f"rollout.{x}" for x in RolloutConfig.__annotations__ if x not in ("ahead", "partial")),
    *("env.", "numerics.exact"),
    *("seed", "train.batch_size", "model.tokenizer"),
    *("data.template", "data.image_args", "data.max_length", "data.truncate_prompt"),
)

# Endings with which a reader, ours included, would take a file for something else than JSONL.
_OTHER_FORMAT = re.compile(r"(?i)\.([ct]sv|txt|xls\w?|parquet|arrow|ya?ml|gz|bz2|xz|zst|zip)")

REWARD_HELP = "a model's folder or hub id, path/to/file.py:name, package.module:name, or a URL"
MODEL_HELP = "folder or hub id, such as runs/ppo/hf, or a checkpoint: runs/ppo/checkpoints/step-N"


def make_parser(command: str, about: str, honoured: Sequence[str]) -> argparse.ArgumentParser:
    """The parser of `rlhf COMMAND`. Its help lists the `honoured` prefixes of settings."""
    parser = argparse.ArgumentParser(
        f"rlhf {command}",
        description=about,
        epilog="It also takes these settings of `rlhf train ppo --help`, and those that start with "
        f"them, as key=value: {', '.join(honoured)}.",
        allow_abbrev=False,
    )
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    return parser


def add_config_option(parser: argparse.ArgumentParser) -> None:
    about = "a run's config.yaml, for its tools, template, sampling, rewards and held-out rows"
    parser.add_argument("--config", action=Once, type=Path, metavar="FILE", help=about)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


class Once(argparse.Action):
    """For an option that names an input. argparse would silently keep only the last of several."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        if getattr(options, self.dest) is not None:
            parser.error(f"{flag} can be given only once")
        setattr(options, self.dest, value)


def split_settings(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split positional arguments into names (of models or rewards) and key=value settings."""
    settings = [x for x in words if re.match(r"\+*[\w.]+=", x) and not Path(x).exists()]
    return [word for word in words if word not in settings], settings


def require_honoured(settings: Sequence[str], honoured: Sequence[str], command: str) -> None:
    """Refuse a key=value setting that `command` would ignore: one with no `honoured` prefix."""
    for key in map(key_of, settings):
        if not key.startswith(tuple(honoured)):
            known = [name for name in flatten(PPOConfig()) if name.startswith(tuple(honoured))]
            hint = nearest_key(key, known) or " See its --help."
            raise RLHFError(f"{key} is not a setting of {command}.{hint}")


def make_config(
    own: Sequence[str],
    settings: Sequence[str],
    rewards: Sequence[str],
    from_run: FromRun = NO_RUN,
) -> RLConfig:
    """A PPO config, which has every setting that these commands use.

    `own` are the command's other arguments as key=value settings, such as `--data` as `data.eval`.
    The commands sample as a run's evaluations do, so their temperature is `eval.temperature`.
    """
    kinds = [(_kind_of(reward), reward) for reward in rewards]
    named = [f"reward.{kind}={reward}" for kind, reward in kinds] if len(rewards) == 1 else []
    typed = list(map(key_of, settings))
    settings = [re.sub(r"^\+*rollout(?=\.temperature=)", "eval", text) for text in settings]
    overrides = ["model.path=null", "deepspeed=zero0", *own, *settings, *named]
    try:
        config = load_config("ppo", overrides, file=[from_run.settings])
    except RLHFError as error:
        raise RLHFError(re.sub(r"^eval(?=\.temperature)", "rollout", str(error))) from None
    if rewards and any(key in REWARD_KEYS for key in typed):
        raise RLHFError("Name rewards as arguments or as settings, not in both ways.")
    if len(rewards) > 1:
        config.reward.mix = [RewardTermConfig(**{kind: reward}) for kind, reward in kinds]  # type: ignore[arg-type]
        rules.check(config)
    if not config.env.is_interactive:  # the run's limits go with its tools
        config.env = EnvConfig(**{k: x for k, x in vars(config.env).items() if f"env.{k}" in typed})
    check_env(config)
    is_greedy = config.eval.temperature == 0
    for key in typed:
        if key.startswith("reward.") and key not in REWARD_KEYS and not has_reward(config):
            raise RLHFError(f"{key} has no effect without a reward.")
        if is_greedy and key.startswith("rollout.top_") and flatten(config)[key]:
            raise RLHFError(f"{key} has no effect at temperature 0, which is greedy.")
    if is_greedy:
        config.rollout.top_k = config.rollout.top_p = None
    return config


def refuse_equal_samples(config: RLConfig, samples: int | None) -> None:
    if config.eval.temperature == 0 and (samples or 1) > 1:
        raise RLHFError(
            f"Temperature 0 is greedy, so the {samples} responses of --n would all be the same. "
            "Set rollout.temperature above 0, or leave --n out."
        )


def has_reward(config: RLConfig) -> bool:
    return bool(source_name(config.reward) or config.reward.mix)


@contextmanager
def start_job(
    config: RLConfig, settings: Sequence[str] = (), from_run: FromRun = NO_RUN
) -> Iterator["InferenceJob"]:
    """Join the ranks, and yield the job. Log messages go to stderr, since results use stdout."""
    from rlhf.engine.recovery import explaining_out_of_memory
    from rlhf.inference.job import InferenceJob

    # With env.tools=null, the user asks for none.
    is_decided = config.env.is_interactive or any(key_of(x) in ANSWERING.values() for x in settings)
    with explaining_out_of_memory(), ExitStack() as cleanup:
        yield InferenceJob(
            config, cleanup, from_run.split_by, "reward" in from_run.settings, not is_decided
        )


def require_new_file(path: Path | None) -> None:
    if path and _OTHER_FORMAT.fullmatch(path.suffix):
        better = path.with_name(f"{path.name.partition('.')[0]}.jsonl")
        raise RLHFError(f"--out writes plain JSONL, and not {path.suffix}. Name it {better}.")
    if path and path.exists():
        raise RLHFError(f"{path} exists. Name a new file.")
    if path and not path.parent.is_dir():
        raise RLHFError(f"{path.parent} is not a folder.")


def write_rows(job: "Job", rows: Iterable[dict[str, Any]], path: Path | None) -> None:
    """Write rows as JSONL to a new file, or to stdout if `path` is None. Collective.

    Each row is written as it arrives, so a job that is cut short keeps what it has done.
    """
    from rlhf.data.read.sources import to_json
    from rlhf.images.marks import with_parts
    from rlhf.tracking.terminal import say

    written = 0
    for row in map(with_parts, rows):
        if job.ranks.is_main and path is None:
            print(to_json(row), flush=True)
        with job.ranks.together():
            if job.ranks.is_main and path is not None:
                with writing(path), path.open("a" if written else "x") as file:
                    file.write(to_json(row) + "\n")
        written += 1
    if job.ranks.is_main and not written:
        say("No row was left to write.", on_stderr=True)
    elif job.ranks.is_main and path:
        say(f"Wrote {written:,} rows to {path}.", on_stderr=True)


def _kind_of(reward: str) -> str:
    if re.match("https?://", reward):
        return "url"
    is_function = ":" in reward or reward.endswith(".py")
    return "fn" if is_function and not Path(reward).is_dir() else "model"

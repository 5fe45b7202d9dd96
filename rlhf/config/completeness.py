"""Check that each input of a run is given exactly once: in the config, or as an argument."""

from collections.abc import Collection, Mapping
from functools import partial

from rlhf.config.assignment import ENDS_DEMO
from rlhf.config.rl import EnvConfig
from rlhf.config.rules import check_advantage
from rlhf.config.schema import (
    Config,
    DistillConfig,
    ExtensibleConfig,
    GRPOConfig,
    RLConfig,
    flatten,
)
from rlhf.errors import RLHFError

_NO_DEMO = "The demo's values apply only when no model, data or reward is given."
# The settings that name a built-in function, by the trainers' argument that takes its place.
BUILT_IN = {"policy_loss": "ppo.loss", "advantage": "grpo.advantage", "preference_loss": "dpo.loss"}
# The same for the settings that name what answers the policy's turns.
ANSWERING = {"tools": "env.tools", "environment": "env.factory", "agent": "env.agent"}
# The input that each of these settings gives, by the name of the trainers' argument for it.
_INPUTS = {
    "model.path": "model",
    "model.tokenizer": "tokenizer",
    "teacher.path": "teacher",
    "data.train": "train_data",
    "data.eval": "eval_data",
    "data.eval_share": "eval_data",
    **{key: argument for argument, key in (ANSWERING | BUILT_IN).items()},
    **{f"{x}.{key}": x for x in ("reward", "cost") for key in ("model", "fn", "url", "mix")},
}
# The trainers' arguments that take functions which training depends on.
_FUNCTIONS = ("reward", "cost", *ANSWERING, *BUILT_IN)
_MAKE_TASKS = {"environment", "agent"}  # these may give the tasks and the rewards
DRIVE = "drive"  # in `from_python`: what the program gave `drive()` in place of the run's own

Names = dict[str, list[str]]  # of functions, by the argument that they were passed in


def check_inputs(
    config: Config, arguments: Mapping[str, object] = {}, optional: Collection[str] = ()
) -> None:
    """Raise `RLHFError` if the model, the data or a reward is missing, or is given twice.

    `arguments` are those of a program's trainer. "reward", "cost" and an RL run's "train_data" can
    be `optional`.
    """
    passed = {name for name, value in arguments.items() if value is not None}
    values, defaults = flatten(config), flatten(type(config)())
    given = set(passed)
    for key, name in _INPUTS.items():
        if name in BUILT_IN and isinstance(arguments.get(name), str):
            text = arguments[name]
            raise RLHFError(f"The trainer's argument takes a function. Set {key}={text}.")
        if values.get(key) != defaults.get(key):
            if name in passed:
                raise RLHFError(f"{key} is set, and is also an argument. Keep one.")
            given.add(name)

    needed = {
        "model": "model.path (a hub id or a folder)",
        "train_data": "data.train (a file, a folder or a hub id)",
    }
    if "train_data" in optional and not config.train.steps:
        needed["train_data"] += " or, if you will give drive() the rows, train.steps"
        optional = set(optional) - {"train_data"}
    if isinstance(config, DistillConfig):
        needed["teacher"] = "teacher.path (a hub id or a folder)"
    if problem := missing_function(values.get("from_python"), config, function_names(arguments)):
        raise RLHFError(f"This config's run {problem} For a new run without it: from_python=null.")
    if isinstance(config, RLConfig):
        check_env(config, {name for name in passed if name != "tools" or arguments[name]})
        needed |= {x: f"{x}.model or {x}.fn (path/to/file.py:name)" for x in config.signals}
        if given & _MAKE_TASKS:
            if not config.train.steps and "train_data" not in given:
                maker = "agent" if "agent" in given else "environment"
                raise RLHFError(f"Set data.train, or train.steps if the {maker} makes the tasks.")
            given |= {"reward", "train_data"}
    if isinstance(config, GRPOConfig) and "advantage" not in passed:
        check_advantage(config)
    if missing := [text for name, text in needed.items() if name not in {*given, *optional}]:
        raise RLHFError(f"Set {', and '.join(missing)}. {_NO_DEMO}")
    wants_eval = {
        "eval.every": config.eval.every,
        "eval.epochs": config.eval.epochs,
        "eval.temperature": values.get("eval.temperature") is not None,
        "checkpoint.best": ":eval/" in (config.checkpoint.best or ""),
        "reward.metrics": values.get("reward.metrics") or arguments.get("metrics"),
    }
    for key, is_set in wants_eval.items():
        if is_set and "eval_data" not in given:
            raise RLHFError(f"{key} has no effect without data.eval or data.eval_share.")


def ends_demo(arguments: Mapping[str, object]) -> bool:
    """Whether a trainer has an argument in place of a setting that would end the demo."""
    return any(arguments.get(_INPUTS[key]) is not None for key in ENDS_DEMO & _INPUTS.keys())


def function_names(arguments: Mapping[str, object]) -> Names | None:
    """The value of `from_python` for a trainer with these arguments."""
    names = {name: _names_in(arguments.get(name)) for name in _FUNCTIONS}
    return {name: found for name, found in names.items() if found} or None


def note_driven(config: ExtensibleConfig, own: Collection[str]) -> None:
    """Record in `from_python` that the run trains on these inputs of a program, such as scores."""
    if own:
        names = config.from_python or {}
        config.from_python = names | {DRIVE: sorted({*names.get(DRIVE, ()), *own})}


def missing_function(before: Names | None, config: Config, now: Names | None) -> str | None:
    """Completes "The run ...", if nothing takes the place of a function that it had `before`."""
    values, defaults = flatten(config), flatten(type(config)())
    for name, functions in (before or {}).items():
        keys = [key for key in _INPUTS if _INPUTS[key] == name and key in values]
        is_set = any(values[key] != defaults[key] for key in keys)
        if keys and len((now or {}).get(name, ())) < len(functions) and not is_set:
            setting = f"{name}.fn" if name in ("reward", "cost") else " or ".join(keys)
            return (
                f"had {name}={', '.join(functions)} from Python. Pass the same to the trainer, or "
                f"name it in {setting}."
            )
    return None


def tools_as_settings(from_python: Names) -> dict[str, str]:
    """By key, how a command would name the tools, environment or agent of a program."""
    named = {x: ",".join(f"FILE.py:{name}" for name in names) for x, names in from_python.items()}
    if "tools" in named:
        named["tools"] = f"[{named['tools']}]"
    return {key: named[x] for x, key in ANSWERING.items() if x in named}


def had_environment(config: Config) -> bool:
    """Whether the run that stored `config` had an environment or an agent, from Python or not."""
    if not isinstance(config, RLConfig):
        return False
    return config.env.has_environment or not _MAKE_TASKS.isdisjoint(config.from_python or ())


def _names_in(argument: object) -> list[str]:
    """It may be a function, or hold several in lists, dicts and pairs with their weights."""
    if isinstance(argument, partial):
        return _names_in(argument.func)
    if callable(argument) and not hasattr(argument, "get_vocab"):  # a classifier's tokenizer
        return [getattr(argument, "__name__", type(argument).__name__)]
    parts = list(argument.values()) if isinstance(argument, Mapping) else argument
    return [x for part in parts for x in _names_in(part)] if isinstance(parts, list | tuple) else []


def placeholder_rows(config: Config) -> list[dict[str, str]]:
    """The training rows of a run without data, whose environment or agent makes the tasks."""
    return [{"prompt": ""} for _ in range(config.train.batch_size)]


def refuse_idle_data_settings(config: Config) -> None:
    """For a run whose program gives it all its training rows."""
    for key in filter(flatten(config).get, ("data.eval_share", "eval.epochs")):
        raise RLHFError(f"{key} has no effect without data.train.")


def check_env(config: RLConfig, passed: Collection[str] = ()) -> None:
    """Refuse `env` settings that clash or have no effect. `passed` names a trainer's arguments."""
    env, values = config.env, flatten(config)
    named = {x: key for x, key in ANSWERING.items() if values[key]}
    named |= {x: f"the argument {x}" for x in ANSWERING if x in passed}
    changed = [name for name, default in vars(EnvConfig()).items() if getattr(env, name) != default]
    if changed and not named:
        raise RLHFError(
            f"env.{changed[0]} has no effect without env.tools, env.factory or env.agent."
        )
    if "agent" not in named:
        return
    if len(named) > 1:
        raise RLHFError(
            f"Can't combine {' and '.join(named.values())}. An agent has its own loop, in which "
            "it calls any tools or environment itself."
        )
    for name in filter(changed.__contains__, ("ground_truth", "max_result_tokens")):
        raise RLHFError(
            f"env.{name} has no effect with an agent, which reads its row and writes its messages."
        )
    if env.threads == 0:
        raise RLHFError(
            "env.threads=0 can't run an agent, since the main thread has to answer its calls. For "
            "one agent at a time, set env.threads=1."
        )
    if env.threads and config.rollout.partial:
        raise RLHFError(
            "With an agent, set env.threads or rollout.partial, not both: the agents that wait "
            "for the next step would hold the places."
        )

"""Python functions as rewards: find one, fill its parameters by name, and check its answer."""

import copy
import importlib
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf.batch import Rollout
from rlhf.engine.ranks import Ranks
from rlhf.errors import RLHFError, did_you_mean

BUILT_IN = ("prompts", "responses", "response_ids")


class FunctionReward:
    """Each rank calls the function on its share of the responses."""

    def __init__(self, function: Callable[..., Any], columns: Collection[str], ranks: Ranks) -> None:
        self._function, self._ranks = function, ranks
        self._name = getattr(function, "__name__", type(function).__name__)
        offered = [*BUILT_IN, *sorted(set(columns) - set(BUILT_IN))]
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        for parameter in named:
            if parameter.name not in offered and parameter.default is parameter.empty:
                raise RLHFError(
                    f"The reward {self._name} takes {parameter.name!r}, which is neither built in "
                    f"nor a data column.{did_you_mean(parameter.name, offered)} "
                    f"On offer: {', '.join(offered)}."
                )
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        self._wanted = offered if takes_all else [p.name for p in named if p.name in offered]

    def __call__(self, rollout: Rollout) -> Tensor:
        mine = self._ranks.share(len(rollout.responses))
        with self._ranks.together():
            scores = self._score(rollout, mine) if mine else []
        return torch.tensor(self._ranks.concatenate(scores), dtype=torch.float32)

    def _score(self, rollout: Rollout, rows: range) -> list[float]:
        sequences = rollout.sequences[rows]
        built_in = {
            "prompts": [rollout.prompts.prompts[row] for row in rows],
            "responses": [rollout.responses[row] for row in rows],
            "response_ids": [
                ids.tolist() for ids in sequences.targets.split(sequences.response_lengths.tolist())
            ],
        }
        arguments = {
            name: built_in.get(name) or [rollout.prompts.columns[row].get(name) for row in rows]
            for name in self._wanted
        }
        try:
            answer = self._function(**copy.deepcopy(arguments))
        except Exception as error:
            raise RLHFError(f"The reward {self._name} raised:\n{_their_traceback(error)}") from None
        answer = answer.tolist() if hasattr(answer, "tolist") else answer
        if not isinstance(answer, list | tuple) or len(answer) != len(rows):
            got = f"{len(answer)} scores" if isinstance(answer, list | tuple) else repr(answer)[:80]
            raise RLHFError(f"The reward {self._name} returned {got} for {len(rows)} responses.")
        return [self._number(score, rollout, row) for score, row in zip(answer, rows, strict=True)]

    def _number(self, score: Any, rollout: Rollout, row: int) -> float:
        score = score.tolist() if hasattr(score, "tolist") else score
        if isinstance(score, int | float) and math.isfinite(score):
            return float(score)
        raise RLHFError(
            f"The reward {self._name} returned {repr(score)[:80]}, not a finite number, for the "
            f"response {rollout.responses[row][:200]!r} to {rollout.sequences.origins[row]}."
        )


def find_function(spec: str) -> Callable[..., Any]:
    """`path/to/file.py:name` or `package.module:name`."""
    home, _, name = spec.rpartition(":")
    if not home or not name:
        raise RLHFError(f"reward.fn={spec}: write path/to/file.py:name or package.module:name.")
    is_file = home.endswith(".py")
    if is_file and not Path(home).expanduser().is_file():
        raise RLHFError(f"reward.fn={spec}: no such file.")
    try:
        module = _import_file(Path(home).expanduser()) if is_file else _import_module(home)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{home}.".startswith(f"{error.name}."):
            raise RLHFError(f"reward.fn={spec}: no module named {error.name}.") from None
        raise RLHFError(f"Importing {home} raised:\n{_their_traceback(error)}") from None
    function = getattr(module, name, None)
    if not callable(function):
        hint = did_you_mean(name, vars(module))
        raise RLHFError(f"reward.fn={spec}: {home} has no function {name}.{hint}")
    return function


def _import_file(path: Path) -> Any:
    _make_importable(path.resolve().parent)  # so that it can import its neighbours
    spec = importlib.util.spec_from_file_location(f"_rlhf_reward_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> Any:
    _make_importable(Path.cwd())  # `python -m` does this, and the `rlhf` command should match it
    return importlib.import_module(name)


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _their_traceback(error: Exception) -> str:
    """Without our own frames."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("rlhf.", "importlib")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()

"""Fill the parameters of a factory or of `reset` by name, from an episode's task."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

from omegaconf import DictConfig

from rlhf.environments.interface import EnvironmentFailed, Task
from rlhf.errors import did_you_mean
from rlhf.images.marks import for_users_code
from rlhf.user_code.signatures import Signature
from rlhf.values import canonical

_BUILT_IN = ("prompt", "seed")
_SKYRL = ("env_config", "extras")


def require_arguments(name: str, signature: Signature, columns: Collection[str]) -> None:
    """Refuse a required parameter that these columns leave unfilled."""
    offered = {*columns, *map(canonical, columns), *_BUILT_IN}
    if "extras" in signature.parameters:
        offered.update(_SKYRL)
    for key in signature.required:
        if key not in offered:
            raise EnvironmentFailed(
                f"{name} takes {key!r}, which is not a column of the data."
                f"{did_you_mean(key, sorted(offered))} It can take: "
                f"{', '.join(sorted({*columns, *_BUILT_IN}))}."
            )


def filled(
    name: str, function: Callable[..., Any], task: Task, fill_kwargs: bool = True
) -> Callable[[], Any]:
    """`function` with its arguments. They are copies, so no episode can change another's row."""
    signature = Signature(function)
    require_arguments(name, signature, task.columns)
    row = dict(task.columns)
    for key in _BUILT_IN:
        if row.get(key) is None:  # Arrow gives a row a null for a field that only others have
            row[key] = getattr(task, key)
    offered = {canonical(key): value for key, value in row.items()} | row
    if "extras" in signature.parameters:
        offered.setdefault("extras", _skyrl_extras(row, task.max_turns))
        if "env_config" in signature.required:
            offered.setdefault("env_config", DictConfig({}))
    arguments = {key: offered[key] for key in signature.parameters if key in offered}
    if signature.takes_kwargs and fill_kwargs:
        arguments = {key: x for key, x in row.items() if key not in signature.fixed} | arguments
    return signature.bind(function, for_users_code(copy.deepcopy(arguments)))


def _skyrl_extras(row: dict[str, Any], max_turns: int | None) -> dict[str, Any]:
    info = row.get("extra_info")
    own_limit = row.get("max_turns") or (isinstance(info, Mapping) and info.get("max_turns"))
    return row | {"max_turns": own_limit or max_turns}

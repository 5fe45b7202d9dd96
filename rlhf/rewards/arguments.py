"""Fill a reward function's parameters by name, in our words or in another framework's."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rlhf.data.chat import Chat
from rlhf.data.rows import canonical
from rlhf.errors import RLHFError, did_you_mean
from rlhf.rewards.scores import Item

_OURS = ("prompts", "responses", "response_ids")
_TRL = ("completions", "completion_ids")
# trlX and OpenRLHF: functions with these expect prompts as the text that the model saw.
_RENDERED = ("samples", "outputs", "queries")
_ANSWERS = ("ground_truth", "labels", "label", "answer", "reward_model")


class Arguments:
    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        fixed: Mapping[str, Any],
        columns: Collection[str],
        chat: Chat,
    ) -> None:
        self._fixed, self._chat = fixed, chat
        parameters = inspect.signature(function).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        self.is_per_row = "solution_str" in named  # verl's convention
        self._renders = any(word in named for word in _RENDERED)
        self._columns = {canonical(x): x for x in sorted(columns)} | {x: x for x in sorted(columns)}

        built_in = ["solution_str", "data_source", "extra_info"] if self.is_per_row else []
        built_in += [] if self.is_per_row else [*_OURS, *_TRL, *_RENDERED, "tokenizer"]
        if any(answer in self._columns for answer in _ANSWERS):
            built_in += ["ground_truth" if self.is_per_row else "labels"]
        offered = list(dict.fromkeys([*built_in, *self._columns]))
        for key, parameter in named.items():
            if key not in (*offered, *fixed) and parameter.default is parameter.empty:
                raise RLHFError(
                    f"The reward {name} takes {key!r}, which is neither built in, nor a data column, "
                    f"nor in its args.{did_you_mean(key, offered)} On offer: "
                    f"{', '.join([*_OURS, *sorted(columns)])}."
                )
        if unknown := [key for key in fixed if key not in named and not takes_all]:
            raise RLHFError(f"The reward {name} has no parameter {unknown[0]!r}.")
        self._wanted = [key for key in offered if (takes_all or key in named) and key not in fixed]

    def __call__(self, items: Sequence[Item]) -> dict[str, Any]:
        """A list for each name; or for a per-row function, the values of its one item."""
        arguments: dict[str, Any] = {}
        for name in self._wanted:
            if name == "tokenizer":
                arguments[name] = self._chat.tokenizer
            else:
                values = copy.deepcopy([self._value(name, item) for item in items])
                arguments[name] = values[0] if self.is_per_row else values
        return arguments | dict(self._fixed)

    def _value(self, name: str, item: Item) -> Any:
        match name:
            case "prompts":
                return self._chat.prompt_text(item.prompt) if self._renders else item.prompt
            case "responses" | "outputs" | "solution_str":
                return item.response
            case "response_ids" | "completion_ids":
                return item.ids
            case "completions" if not isinstance(item.prompt, str):
                return [{"role": "assistant", "content": item.response}]
            case "completions":
                return item.response
            case "samples" | "queries":
                return self._chat.prompt_text(item.prompt) + item.response
            case "ground_truth" | "labels" if name not in self._columns:
                column = next(answer for answer in _ANSWERS if answer in self._columns)
                value: Any = item.columns.get(self._columns[column])
                return value["ground_truth"] if column == "reward_model" else value
            case "extra_info" if name not in self._columns:
                return dict(item.columns)
        return item.columns.get(self._columns.get(name, name))

"""Fill a reward function's parameters by name. Other frameworks' names are understood too."""

import copy
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from rlhf.chat.calls.parts import opened_reasoning
from rlhf.chat.encoder import Chat
from rlhf.chat.messages import LIST_RESULT, Message
from rlhf.data.rules import TODAY, Rule, Rules
from rlhf.data.truth import GroundTruth
from rlhf.errors import RLHFError, did_you_mean
from rlhf.images.marks import for_users_code
from rlhf.rewards.parsing import CallLog
from rlhf.rewards.scores import RewardInput, query_text
from rlhf.user_code.signatures import Signature, reads_parameter, without_partial
from rlhf.values import canonical

log = logging.getLogger(__name__)

_OURS = ("prompts", "responses", "response_ids")
_READINGS = ("finished", "final_answers")  # which a function in any form can take
# Both give the row's source. Unlike the names in BUILT_IN, they yield to a column of that name.
_SOURCE = ("source", "data_source")
_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_TRLX = ("samples", "prompts", "outputs", "tokenizer")
_OPENRLHF = ("queries", "prompts")
_VERL_ROW = ("solution_str", "data_source", "extra_info")
_VERL_BATCH = ("solution_strs", "data_sources", "extra_infos")
BUILT_IN = {*_OURS, *_READINGS, *_TRL, *_TRLX, *_OPENRLHF, *_VERL_ROW, *_VERL_BATCH}

# The names under which trlX and OpenRLHF pass the response. Data may well have such columns.
_AMBIGUOUS = {"samples", "outputs", "queries"}
_NEEDS_TOKENIZER = {"response_ids", "completion_ids", "tokenizer", *_AMBIGUOUS}


class Arguments:
    """Decides once what each parameter of a function gets. `bind` makes a call with those.

    Attributes:
        is_per_row: Whether the function takes one response, as verl's do, rather than lists.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        fixed: Mapping[str, Any],
        columns: Collection[str],
        chat: Chat | None,
        truth: GroundTruth,
        offers_environments: bool = False,
        rules: Rules = TODAY,
    ) -> None:
        """`fixed` is the reward's `args`. `chat` is the policy's, if there is a policy."""
        self._name, self._fixed, self._truth = name, dict(fixed), truth
        self._chat: Any = chat
        self._columns = {*columns, *map(canonical, columns)}
        self._function, self._signature = function, Signature(function)
        signature, takes_kwargs = self._signature, self._signature.takes_kwargs
        named = signature.parameters.keys() - fixed.keys()
        self.is_per_row = "solution_str" in named
        is_verl = bool(named & {"solution_str", "solution_strs"})

        self._built_in = self._choose_built_in(named, takes_kwargs)
        self._built_in |= self._readings(named, takes_kwargs and not is_verl, rules)
        if offers_environments and not is_verl:
            self._built_in.add("environments")
        asked = self._built_in & named
        if chat is None:
            if needed := sorted(asked & _NEEDS_TOKENIZER):
                raise RLHFError(
                    f"The reward {name} takes {needed[0]!r}. Name a tokenizer: model.path=…"
                )
            self._built_in -= _NEEDS_TOKENIZER
        # trlX and OpenRLHF pass each prompt as the text that the model saw.
        self._renders_prompts = bool(asked & _AMBIGUOUS)
        self._is_openrlhf = "queries" in asked
        has_ids = bool(asked & {"response_ids", "completion_ids"})
        self._retokenizes = bool(asked & {"samples", "outputs", "tokenizer"}) and not has_ids

        offered = self._built_in | self._columns | named & {*_SOURCE, "images"}
        if is_verl:  # verl passes no columns, so a default such as `score=1.0` has to stay
            offered -= named - set(signature.required) - self._built_in
        answer = "labels"
        if is_verl:
            answer = "ground_truth" if self.is_per_row else "ground_truths"
        # A function for TRL, which takes **kwargs, is not stopped by a doubt about what it ignores.
        is_asked = answer in named or is_verl or self._is_openrlhf or truth.column
        has_answer = truth.is_settled or self._is_openrlhf
        self._answers = {answer} if is_asked and has_answer else set()
        if truth.column:
            self._answers |= named & {"answer", "ground_truth"}
            if not self._answers & named and not takes_kwargs:
                raise RLHFError(
                    f"reward.ground_truth has no effect: {name} takes no such argument."
                )
        offered |= self._answers
        self._ignores_answer = answer in named and not reads_parameter(function, answer)
        if self._is_openrlhf and answer in named and not self._ignores_answer:
            truth.require_no_other_column(answer)

        for key in signature.required:
            if key not in offered and key not in fixed:
                raise RLHFError(
                    f"The reward {name} takes {key!r}, which is neither built in, nor a data "
                    f"column, nor in its args.{did_you_mean(key, sorted(offered))} It can take: "
                    f"{', '.join([*_OURS, *_READINGS, *sorted({'source', 'images', *columns})])}."
                )
        require_known_arguments(name, signature, fixed)
        unfixed = offered - fixed.keys() - signature.fixed
        self._wanted = sorted(unfixed if takes_kwargs else offered & named)
        self.reads_environments = "environments" in self._built_in.intersection(self._wanted)

    def bind(self, inputs: Sequence[RewardInput], call_log: CallLog) -> Callable[[], Any]:
        """Each parameter gets a list, or in a per-row function, the value for its one input."""
        arguments: dict[str, Any] = {}
        for name in self._wanted:
            match name if name in self._built_in else None:
                case "tokenizer":
                    arguments[name] = self._chat.tokenizer
                case "trainer_state":
                    step, total = inputs[0].progress
                    arguments[name] = SimpleNamespace(global_step=max(step - 1, 0), max_steps=total)
                case "log_metric" | "log_extra":
                    arguments[name] = getattr(call_log, name)
                case "_inputs":
                    arguments[name] = inputs
                case "environments":
                    arguments[name] = [x.interaction and x.interaction.environment for x in inputs]
                case _:
                    values = [self._value(name, item) for item in inputs]
                    # Lists of ids are new ones, and copying them would take longer than a reward.
                    if name not in self._built_in & {"response_ids", "completion_ids"}:
                        values = for_users_code(copy.deepcopy(values))
                    arguments[name] = values[0] if self.is_per_row else values
        return self._signature.bind(self._function, arguments | self._fixed)

    def tokenizations(self, item: RewardInput) -> list[list[int]]:
        """The ids that a function for trlX may get when it tokenizes the response again."""
        if not self._retokenizes:
            return []
        encode, (prompt, output) = self._chat.tokenizer.encode, self._prompt_and_output(item)
        after_prompt = encode(prompt + output)[len(encode(prompt)) :]
        return [encode(output, add_special_tokens=False), encode(output), after_prompt]

    def _choose_built_in(self, named: set[str], takes_kwargs: bool) -> set[str]:
        """The names that are filled from the responses, even if a column has the same name."""
        if "_inputs" in named:  # our own rewards take the `RewardInput`s themselves
            return {"_inputs"}
        if self.is_per_row:
            return set(_VERL_ROW)
        if "solution_strs" in named:
            return set(_VERL_BATCH)
        built_in = {*_OURS, *_TRL, *_TRLX, *_OPENRLHF}
        if named & {"completions", "completion_ids"}:  # in TRL, every other name is a column's
            return built_in - (self._columns - set(_TRL))
        if named & {"responses", "response_ids"}:
            return built_in - (self._columns & _AMBIGUOUS)
        asked = named & _AMBIGUOUS
        for key in sorted((asked or _AMBIGUOUS if takes_kwargs else asked) & self._columns):
            is_evident = len(asked) > 1 or {"queries", "labels"} <= named
            advice = "For the column, give the function a parameter `responses` or `completions`."
            if key in named and takes_kwargs and not is_evident:
                raise RLHFError(
                    f"The reward {self._name} takes {key!r}, which could be the data's column or "
                    f"the model's responses. {advice} For the responses, rename the column."
                )
            log.info(
                "The reward %s gets the model's responses as %r, not the data's column. %s",
                *(self._name, key, advice),
            )
        return built_in

    def _readings(self, named: set[str], takes_kwargs: bool, rules: Rules) -> set[str]:
        """Which of `_READINGS` it gets. A column of such a name may be what the function means."""
        is_ours = str(getattr(without_partial(self._function), "__module__", "")).startswith(
            "rlhf."
        )
        if not (is_ours or rules.has(Rule.FINISHED)):
            named = named - self._columns
        for key in () if is_ours else sorted(named & self._columns & set(_READINGS)):
            raise RLHFError(
                f"The reward {self._name} takes {key!r}, which could be the data's column or "
                "rlhf's reading of the response. For the column, take it from **kwargs. For the "
                f"reading, set data.ignore_columns={key}."
            )
        return {x for x in _READINGS if x in named or (takes_kwargs and x not in self._columns)}

    def _value(self, name: str, item: RewardInput) -> Any:
        match name if name in self._built_in else None:
            case "prompts":
                return self._prompt_text(item) if self._renders_prompts else item.prompt
            case "responses" | "solution_str" | "solution_strs":
                return item.response
            case "finished":
                return item.finished
            case "final_answers":
                return item.final_answer
            case "response_ids" | "completion_ids":
                return item.ids.tolist()
            case "completions" if item.interaction:
                return list(map(_with_list_result, item.interaction.messages))
            case "completions" if not isinstance(item.prompt, str):
                return [{"role": "assistant", "content": item.response}]
            case "completions":
                return item.response
            case "outputs":
                return self._prompt_and_output(item)[1] if self._renders_prompts else item.response
            case "samples":
                return "".join(self._prompt_and_output(item))
            case "queries":
                return query_text(item, self._chat)
        return self._column(name, item)

    def _prompt_text(self, item: RewardInput) -> str:
        return self._chat.row_prompt_text(item.prompt, item.columns)

    def _prompt_and_output(self, item: RewardInput) -> tuple[str, str]:
        """A tag with which the template opens the reasoning is only in the first."""
        prompt = self._prompt_text(item)
        return prompt, item.response.removeprefix(opened_reasoning(prompt[-200:]))

    def _column(self, name: str, item: RewardInput) -> Any:
        columns = {**item.canonical_columns, **item.columns}
        if name in self._answers:
            truth = (
                None if self._ignores_answer else self._truth.of(item.columns, name, item.origin)
            )
            return "" if truth is None and self._is_openrlhf else truth
        if name == "data_source" or (name == "data_sources" and name not in columns):
            return item.source if columns.get("data_source") is None else columns["data_source"]
        if name in columns:
            return columns[name]
        if name == "source" and name not in self._columns:
            return item.source
        if name == "images":
            return list(item.images)
        if name in ("extra_info", "extra_infos"):
            return columns.get("extra_info", dict(item.columns))
        return columns.get(canonical(name))


def _with_list_result(message: Message) -> Message:
    """As in TRL, the content of a tool's message is a list if the tool returned one."""
    message = dict(message)
    message["content"] = message.pop(LIST_RESULT, message["content"])
    return message


def require_known_arguments(name: str, signature: Signature, args: Mapping[str, Any]) -> None:
    """Refuse a key in the `args` of the reward `name` that its function can't take."""
    known = signature.parameters.keys() | signature.fixed
    for key in args:
        if key not in known and not signature.takes_kwargs:
            hint = did_you_mean(key, known)
            raise RLHFError(f"The reward {name} has no parameter {key!r}.{hint}")

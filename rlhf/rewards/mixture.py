"""The rewards of a run, added up with their weights."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf.config.rewards import RewardSpec, SignalConfig, single, source_name
from rlhf.data.chat import Chat
from rlhf.data.prompt_template import PromptTemplate
from rlhf.data.rows import canonical
from rlhf.engine.runtime import Runtime
from rlhf.errors import RLHFError, did_you_mean
from rlhf.models.body import BodyOptions
from rlhf.models.source import Source
from rlhf.rewards.answers import naming
from rlhf.rewards.arguments import Arguments
from rlhf.rewards.endpoint import Endpoint
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.loading import find_function
from rlhf.rewards.model import Judge, ModelReward, source_of
from rlhf.rewards.scores import Item, Reward, Score, ids_of

# Under reward/ these are statistics of the total.
_TAKEN = ("mean", "std", "min", "max", "shaped")


@dataclass
class Part:
    """One reward, found and checked. `Mixture.load` gives it its weights or its processes."""

    name: str
    spec: RewardSpec
    what: Judge | Callable[..., Any]
    reward: Reward | None = None


@dataclass(frozen=True)
class Scored:
    by_token: Tensor  # [B, R]; a whole response's score stands at its last token
    logged: dict[str, list[float]]  # by name, the scores before weighting
    unscored: list[int]  # the rows for which every reward returned None

    @property
    def totals(self) -> Tensor:
        return self.by_token.sum(1)


def find_parts(
    key: str, specs: Sequence[RewardSpec], given: Any, find_model: Callable[[str, str], Source]
) -> list[Part]:
    """`key` is the config's section, "reward" or "cost".

    `given`, from a program: a callable, a (callable, weight), or a list or dict of those.
    """
    parts: list[Part] = []
    for spec, what in _pair_up(specs, given):
        if spec.model:
            what = Judge(find_model(f"{key}.model", spec.model), spec.label, spec.normalize)
            what.require_one_score()
        elif spec.url or spec.fn:
            what = find_function(f"{key}.fn", spec.fn) if spec.fn else Endpoint(spec)
        name = spec.name or _default_name(what)
        taken = [*_TAKEN, *(part.name for part in parts)]
        if name in taken and spec.name:
            raise RLHFError(f"The reward name {name!r} is taken. Choose another.")
        parts.append(Part(f"{name}_{len(parts) + 1}" if name in taken else name, spec, what))
    return parts


def specs_of(config: SignalConfig) -> list[RewardSpec]:
    return config.mix or [single(config)]


class Mixture:
    def __init__(
        self, parts: list[Part], columns: set[str], chat: Chat | None, runtime: Runtime
    ) -> None:
        self._parts, self._chat, self._runtime = parts, chat, runtime
        for part in parts:
            spec = part.spec
            for name in _template(spec.relative_to).columns if spec.relative_to else ():
                if name not in map(canonical, columns):
                    raise RLHFError(
                        f"relative_to={name} is no data column.{did_you_mean(name, columns)}"
                    )
            if not isinstance(part.what, Judge):
                arguments = Arguments(part.name, part.what, spec.args, columns, chat)
                timeout = None if spec.url else spec.timeout  # an endpoint times each request
                part.reward = function = FunctionReward(
                    part.name, part.what, arguments, runtime.ranks, timeout, spec.workers
                )
                runtime.on_close(function.close)

    def __bool__(self) -> bool:
        return bool(self._parts)

    @property
    def model_source(self) -> Source | None:
        """Of the first reward that is a model."""
        return next(filter(None, (source_of(part.what) for part in self._parts)), None)

    def load(self, options: BodyOptions) -> None:
        for part in self._parts:
            if isinstance(part.what, Judge) and part.reward is None:
                engine = self._runtime.frozen("reward model", partial(part.what.load, options))
                part.reward = ModelReward(part.what, engine)

    def __call__(self, items: Sequence[Item], required: bool = True) -> Scored:
        """If `required`, every response has to get a score from at least one of the rewards."""
        items = [replace(item, progress=self._runtime.progress) for item in items]
        totals = torch.zeros((len(items), max(len(item.ids) for item in items)))
        unscored, logged = dict(enumerate(items)), dict[str, list[float]]()
        for part in self._parts:
            for row, score in enumerate(self._scores(part, items)):
                for key, extra in score.extras.items():
                    logged.setdefault(f"{part.name}/{key}", []).append(extra)
                if score.value is not None:
                    values = place(totals, row, items[row], score.value, part.spec.weight)
                    logged.setdefault(part.name, []).append(values)
                    unscored.pop(row, None)
        if unscored and required:
            names = ", ".join(part.name for part in self._parts)
            item = next(iter(unscored.values()))
            raise RLHFError(f"Every reward ({names}) returned None for {naming(item)}.")
        return Scored(totals, logged, list(unscored))

    def _scores(self, part: Part, items: Sequence[Item]) -> list[Score]:
        assert part.reward is not None
        scores = part.reward(items)
        if part.spec.relative_to is None:
            return scores
        template = _template(part.spec.relative_to)
        baselines = part.reward([self._reference(item, template) for item in items])
        return [_minus(*pair) for pair in zip(scores, baselines, strict=True)]

    def _reference(self, item: Item, template: PromptTemplate) -> Item:
        def text_of(column: str) -> str:
            text = {canonical(name): x for name, x in item.columns.items()}.get(column)
            if not isinstance(text, str):
                raise RLHFError(f"{item.origin}: field {column!r} must be text, for relative_to.")
            return text

        response = template.fill(text_of)
        return replace(item, response=response, ids=ids_of(response, self._chat))


def place(
    totals: Tensor, row: int, item: Item, value: float | list[float], weight: float = 1
) -> float:
    """Add a score to `totals` [B, R], ending at its response's last token. Returns its sum."""
    values, end = torch.tensor(value).reshape(-1), len(item.ids)
    totals[row, end - len(values) : end] += weight * values
    return values.sum().item()


def logged_means(prefix: str, scored: Sequence[Scored]) -> dict[str, float]:
    names = dict.fromkeys(name for part in scored for name in part.logged)
    return {
        f"{prefix}/{name}": statistics.fmean(
            x for part in scored for x in part.logged.get(name, ())
        )
        for name in names
    }


def _template(relative_to: str) -> PromptTemplate:
    return PromptTemplate(
        relative_to if "{" in relative_to else f"{{{relative_to}}}", "relative_to"
    )


def _minus(score: Score, baseline: Score) -> Score:
    if score.value is None or baseline.value is None:
        return replace(score, value=None)
    base = sum(baseline.value) if isinstance(baseline.value, list) else baseline.value
    if isinstance(score.value, list):
        return replace(score, value=[*score.value[:-1], score.value[-1] - base])
    return replace(score, value=score.value - base)


def _pair_up(specs: Sequence[RewardSpec], given: Any) -> list[tuple[RewardSpec, Any]]:
    """A spec without a source holds the options for what the program gave."""
    paired: list[tuple[RewardSpec, Any]] = [(spec, None) for spec in specs if source_name(spec)]
    options = next((spec for spec in specs if not source_name(spec)), RewardSpec())
    if isinstance(given, Mapping):
        entries = list(given.items())
    else:
        many = isinstance(given, list | tuple) and not _is_weighted(given)
        entries = [(options.name, x) for x in (given if many else [] if given is None else [given])]
    if given is not None and not entries:
        raise RLHFError("The list of rewards is empty.")
    for name, entry in entries:
        what, weight = entry if _is_weighted(entry) else (entry, 1.0)
        if not callable(what):
            raise RLHFError(f"A reward is a function or a RewardModel, not {type(what).__name__}.")
        paired.append((replace(options, name=name, weight=options.weight * weight), what))
    return paired


def _is_weighted(entry: Any) -> bool:
    return isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], int | float)


def _default_name(what: Any) -> str:
    if source := source_of(what):
        path = Path(source.path)
        return (path.parent.name if path.name == "hf" else path.name) or "model"
    what = what.func if isinstance(what, partial) else what
    return getattr(what, "__name__", type(what).__name__.lower()).strip("<>")

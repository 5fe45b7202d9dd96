"""GRPO's advantage, built in or a user's: find it, call it for each group, and check its result."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.batch import prefix_mask, sum_by_row
from rlhf.config.schema import GRPOConfig
from rlhf.episodes import Episode, Rollout
from rlhf.errors import RLHFError
from rlhf.objectives.advantages import GROUP_ADVANTAGES
from rlhf.run import Run
from rlhf.user_code.by_name import FunctionByName
from rlhf.user_code.loading import find_function

Terms = Mapping[str, float]  # an episode's total from each term of the reward that scored it

_OFFERED = (
    *("rewards", "terms", "turn_rewards", "lengths", "finished", "responses"),
    *("mask", "ids", "turns", "sampler_logprobs", "log_metric"),
)
_ON_REQUEST = ("token_rewards", "batch_rewards", "kl_penalty")
_SHAPED, _UNSHAPED = {"rewards", "token_rewards"}, {"terms", "turn_rewards"}
_TRAINERS_METRICS = ("flat_groups", "dropped_groups", "rollouts", "skipped")


class GroupAdvantage:
    """The function that `grpo.advantage` names. Making it validates it, and needs no weights."""

    def __init__(
        self,
        run: Run,
        config: GRPOConfig,
        columns: Collection[str],
        from_program: Mapping[str, Any],
    ) -> None:
        """Collective.

        Args:
            columns: Those of the data. A program that takes the steps itself may add others.
            from_program: The trainer's arguments, with any `advantage`.
        """
        self._ranks, self._samples = run.ranks, config.samples
        name, function = config.grpo.advantage, from_program.get("advantage")
        with run.ranks.together():
            if function is None:
                function = GROUP_ADVANTAGES.get(name) or find_function(
                    "grpo.advantage", name, run.user_files
                )
            columns, is_driven = {"source", *columns}, bool(from_program.get("is_driven"))
            self._function = FunctionByName(
                "advantage", function, _OFFERED, _ON_REQUEST, (), columns, is_driven
            )
            self._require_rewards(config)

    def takes(self, name: str) -> bool:
        return name in self._function.inputs

    def __call__(
        self, rollout: Rollout, rewards: Tensor, kl_penalty: Tensor, terms: Sequence[Terms]
    ) -> tuple[Tensor, dict[str, float]]:
        """Each token's advantage [N], and the logged metrics. Collective.

        `rewards` and `kl_penalty` are [N], and `terms` has an entry for each episode.
        """
        lengths, slices = rollout.response_lengths, rollout.response_slices
        totals = {"rewards": sum_by_row(rewards, lengths)}
        if self.takes("kl_penalty"):
            totals["kl_penalty"] = sum_by_row(kl_penalty, lengths)
        groups, logged = defaultdict[int, list[int]](list), defaultdict[str, list[Tensor]](list)
        for row, episode in enumerate(rollout):
            groups[episode.group].append(row)
        advantages = torch.zeros(len(rewards))
        with self._ranks.together():
            for rows in groups.values():
                if len(rows) == 1 and self._samples > 1:  # the others failed, or got no score
                    continue
                episodes = [rollout.episodes[row] for row in rows]
                inputs: dict[str, Any] = {name: x[rows] for name, x in totals.items()}
                inputs |= self._group_inputs(
                    episodes, [rewards[slices[row]] for row in rows], [terms[row] for row in rows]
                )
                if self.takes("batch_rewards"):
                    inputs["batch_rewards"] = totals["rewards"].clone()
                inputs["log_metric"], first = partial(self._log_metric, logged), episodes[0]
                found = self._function(inputs, {"source": first.source, **first.columns})
                padded = self._checked(found, totals["rewards"][rows], lengths[rows], first.origin)
                for row, own in zip(rows, padded, strict=True):
                    advantages[slices[row]] = own[: lengths[row]]
        return advantages, {f"grpo/{k}": torch.cat(x).mean().item() for k, x in logged.items()}

    def _group_inputs(
        self, episodes: list[Episode], token_rewards: list[Tensor], terms: list[Terms]
    ) -> dict[str, Any]:
        """Only those that the function takes are made."""
        pad = partial(pad_sequence, batch_first=True)
        lengths = torch.tensor(list(map(len, token_rewards)))
        makers: dict[str, Callable[[], Any]] = {
            "lengths": lengths.float,
            "finished": lambda: torch.tensor([x.finished for x in episodes]),
            "responses": lambda: [x.response for x in episodes],
            "terms": lambda: _by_term(terms),
            "mask": lambda: prefix_mask(lengths),
            "ids": lambda: pad([x.response_ids for x in episodes]),
            "token_rewards": lambda: pad(token_rewards),
            "sampler_logprobs": lambda: pad([x.logprobs for x in episodes]),
            "turns": lambda: pad(list(map(_turn_of_each_token, episodes))),
            "turn_rewards": lambda: pad(list(map(_reward_of_each_turn, episodes))),
        }
        return {name: make() for name, make in makers.items() if self.takes(name)}

    def _require_rewards(self, config: GRPOConfig) -> None:
        """The function has to read some reward, and a shaped one if a setting shapes them."""
        title, inputs = self._function.title, self._function.inputs
        if not inputs & (_SHAPED | _UNSHAPED):
            raise RLHFError(
                f"{title} needs a parameter 'rewards', 'token_rewards', 'terms' or 'turn_rewards'."
            )
        defaults = type(config)().reward
        for key in () if inputs & _SHAPED else ("clip", "scale", "unfinished_penalty"):
            if getattr(config.reward, key) != getattr(defaults, key):
                raise RLHFError(
                    f"{title} takes neither 'rewards' nor 'token_rewards', so reward.{key} has no "
                    "effect."
                )

    def _checked(self, returned: Any, rewards: Tensor, lengths: Tensor, origin: str) -> Tensor:
        """[G, R] what the function returned for a group with these `rewards` and `lengths` [G]."""
        mask = prefix_mask(lengths)
        try:
            advantages = torch.as_tensor(returned).detach().float().cpu()
        except (TypeError, ValueError, RuntimeError):
            found = f"a {type(returned).__name__}"
        else:
            found = f"the shape {list(advantages.shape)}"
            if advantages.shape in (rewards.shape, mask.shape):
                padded = advantages.reshape(len(mask), -1).expand_as(mask)
                if padded[mask].isfinite().all() or not rewards.isfinite().all():
                    return padded
                found = f"a non-finite value, in {advantages.tolist()!s:.200},"
        raise RLHFError(
            f"{self._function.title} returned {found} for the rewards {rewards.tolist()!s:.200} of "
            f"{origin}. It has to return a finite number for each response, {list(rewards.shape)}, "
            f"or for each token, {list(mask.shape)}."
        )

    def _log_metric(self, logged: Mapping[str, list[Tensor]], name: str, value: Any) -> None:
        if name in _TRAINERS_METRICS:
            raise RLHFError(
                f"{self._function.title} logs {name!r}, but grpo/{name} is taken. Choose another "
                "name."
            )
        logged[name].append(torch.as_tensor(value).detach().cpu().double().flatten())


def _by_term(terms: list[Terms]) -> dict[str, Tensor]:
    """[G] for each term that scored any of the episodes, with NaN where it gave None."""
    names = dict.fromkeys(name for own in terms for name in own)
    return {name: torch.tensor([own.get(name, torch.nan) for own in terms]) for name in names}


def _turn_of_each_token(episode: Episode) -> Tensor:
    return torch.repeat_interleave(torch.tensor([turn.length for turn in episode.turns]))


def _reward_of_each_turn(episode: Episode) -> Tensor:
    return torch.tensor([turn.reward or 0 for turn in episode.turns], dtype=torch.float32)

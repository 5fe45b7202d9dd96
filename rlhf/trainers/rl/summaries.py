"""What is logged about a scored rollout: its metrics, and its samples."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from rlhf.episodes import EndReason, Episode, FailedEpisode, Rollout
from rlhf.images.marks import prompt_with_parts, with_parts
from rlhf.metrics import distribution, measure, repetition
from rlhf.results import Sample
from rlhf.rewards.totals import SignalScores, unscored_rows

_CHECKED_FOR_REPETITION = 32  # the most responses of a step


def rollout_metrics(rollout: Rollout, scores: SignalScores) -> dict[str, float]:
    """The means of `episode_statistics`, and statistics of the scores."""
    metrics = {name: x.mean().item() for name, x in episode_statistics(rollout).items()}
    metrics |= rollout.decode_counts.metrics() | _term_metrics(scores)
    for name, signal in scores.items():
        metrics |= distribution(name, measure(signal.known_totals))
    checked = rollout.episodes[:: math.ceil(len(rollout) / _CHECKED_FOR_REPETITION)]
    metrics["response/repetition"] = fmean(repetition(x.response_ids.tolist()) for x in checked)
    scored = zip(rollout, scores["reward"].tolist(), strict=True)
    if cut_off := [score for x, score in scored if not x.finished and score is not None]:
        metrics["response/cut_off_reward"] = sum(cut_off) / len(cut_off)
    return metrics


def episode_statistics(rollout: Rollout) -> dict[str, Tensor]:
    """By the name of a metric, a number for each episode. Its mean is what is logged."""
    numbers = {
        "response/length": rollout.response_lengths.float(),
        "response/finished": rollout.finished.float(),
    }
    if not rollout.failed and not any(episode.is_interactive for episode in rollout):
        return numbers
    played: list[Episode | FailedEpisode] = [*rollout, *rollout.failed]
    counts = {
        "env/turns": [len(x.turns) for x in rollout],
        "env/calls": [sum(turn.calls for turn in x.turns) for x in rollout],
        "env/errors": [sum(turn.errors for turn in x.turns) for x in rollout],
        **{f"env/end/{reason}": [x.end_reason is reason for x in played] for reason in EndReason},
    }
    if any(episode.calls for episode in rollout):
        counts["env/branches"] = [len(x.branch_lengths) for x in rollout]
    return numbers | {name: torch.tensor(x, dtype=torch.float32) for name, x in counts.items()}


def _term_metrics(scores: SignalScores) -> dict[str, float]:
    """The mean of each signal's terms before weighting, and the count of unscored responses."""
    metrics: dict[str, float] = {}
    for signal, batch in scores.items():
        metrics |= {f"{signal}/{name}": fmean(values) for name, values in batch.logged.items()}
    if unscored := len(unscored_rows(scores)):
        metrics["response/unscored"] = unscored
    return metrics


def samples_to_log(
    rollout: Rollout,
    scores: SignalScores,
    left_out: Mapping[int, str] | None = None,
    advantages: Mapping[int, float] | None = None,
) -> list[Sample]:
    """Each response as it is logged. One without a score has the reward None.

    Args:
        left_out: By row, why dynamic sampling kept a response from training.
        advantages: By row, of the responses that were trained on.
    """
    samples = []
    for row, (x, reward) in enumerate(zip(rollout, scores["reward"].tolist(), strict=True)):
        extra = {key: value for s in scores.values() for key, value in s.annotations[row].items()}
        if left_out and row in left_out:
            extra["dropped"] = left_out[row]
        terms = {
            name if signal == "reward" else f"{signal}/{name}": score
            for signal, batch in scores.items()
            for name, score in batch.terms[row].items()
        }
        scored = replace(sample_of(x), reward=reward, extra=extra or None, terms=terms or None)
        samples.append(replace(scored, advantage=(advantages or {}).get(row)))
    return samples


def sample_of(episode: Episode) -> Sample:
    """What is logged of an episode, besides its scores."""
    return Sample(
        prompt_with_parts(episode.prompt),
        episode.response,
        reward=None,
        messages=with_parts(episode.messages) if episode.is_interactive else None,
        end_reason=episode.end_reason.value,
        length=len(episode.logprobs),
        group=episode.group,
        row=episode.row,
        source=episode.source or None,
        calls=with_parts(episode.calls),
    )
